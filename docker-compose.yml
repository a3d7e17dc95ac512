# Postgres with pg_partman, one Kafka broker and walpost, to try on one machine.
name: walpost

x-walpost: &walpost
  build: .
  environment:
    WALPOST_DATABASE_URL: postgres://postgres:postgres@postgres/postgres
    WALPOST_BROKERS: kafka:19092

services:
  postgres:
    build:
      dockerfile_inline: |
        FROM postgres:17
        RUN apt-get update \
            && apt-get install -y --no-install-recommends postgresql-17-partman \
            && rm -rf /var/lib/apt/lists/*
    command: [postgres, -c, wal_level=logical]
    environment:
      POSTGRES_PASSWORD: postgres
    ports: ["127.0.0.1:5432:5432"]
    healthcheck:
      # Over TCP: while the image sets itself up, a temporary server answers on the socket.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, postgres]
      interval: 2s
      retries: 30

  kafka:
    image: apache/kafka:4.1.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_LISTENERS: INTERNAL://:19092,HOST://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INTERNAL://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INTERNAL:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    ports: ["127.0.0.1:9092:9092"]

  init:
    <<: *walpost
    command: [init]
    depends_on:
      postgres: { condition: service_healthy }

  walpost:
    <<: *walpost
    command: [run]
    # Longer than --shutdown-timeout.
    stop_grace_period: 15s
    depends_on:
      init: { condition: service_completed_successfully }
      kafka: { condition: service_started }
