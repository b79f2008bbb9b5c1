# Stand-ins for the usual images of these servers, which start in the same way.

FROM servers AS postgres
COPY --chmod=755 postgres.sh /usr/local/bin/
RUN ln -s /usr/lib/postgresql/*/bin/* /usr/local/bin && mkdir /docker-entrypoint-initdb.d
ENV PGDATA=/var/lib/postgresql/data
ENTRYPOINT ["postgres.sh"]
CMD ["postgres"]

FROM servers AS redis
USER redis
WORKDIR /var/lib/redis
CMD ["redis-server", "--protected-mode", "no"]

FROM servers AS nginx
RUN ln -sf /dev/stderr /var/log/nginx/error.log
CMD ["nginx", "-g", "daemon off;"]
