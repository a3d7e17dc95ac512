FROM rust:1-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release \
    && strip target/release/walpost \
    && packaging/notices.sh >notices \
    && cat LICENSE notices >copyright

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get upgrade -y \
    && apt-get install -y --no-install-recommends ca-certificates libssl3 zlib1g \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /source/target/release/walpost /usr/local/bin/walpost
COPY --from=build /source/copyright /usr/local/share/doc/walpost/copyright
USER 65534:65534
ENTRYPOINT ["walpost"]
CMD ["run"]
