FROM scratch AS other
COPY <<shared <<only-other /
in both layers
shared
only-other
FROM scratch
COPY --from=other --chmod=644 /shared /
ENV A=b
RUN --mount=from=other,target=/in --mount=type=secret,id=key --network=none no-such-program
