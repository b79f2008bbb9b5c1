# Not a recipe: the JDK's package runs java, which needs a /proc that mmdebstrap cannot always mount.
FROM agentenv/python
RUN --mount=target=/debs mkdir -p /usr/share/man/man1 && cp /debs/*.deb /var/cache/apt/archives \
    && apt-get install -qq --no-install-recommends /debs/*.deb && apt-get clean
