#!/usr/bin/env bash
# Runs a command that writes events, and then delivers those events to Kafka:
#
#   export DATABASE_URL=postgres://postgres@localhost/shop WALPOST_BROKERS=localhost:9092
#   ./pipeline-in-ci.sh ./place-some-orders
#
# Apply the migrations and create the topics first. Use it only on a throwaway database.
set -euo pipefail
: "${1:?give the command that writes events}" "${DATABASE_URL:?}" "${WALPOST_BROKERS:?}"

# With names of its own, the teardown below cannot remove another pipeline.
export WALPOST_SLOT=walpost_ci WALPOST_PUBLICATION=walpost_ci

# Only what is committed after `init` is sent.
walpost init
# A slot that is left behind keeps WAL for ever.
trap 'walpost teardown --force' EXIT

"$@"

# `run` would wait for ever for a missing topic or broker.
timeout "${DELIVERY_TIMEOUT:-60}" walpost run --until-caught-up
