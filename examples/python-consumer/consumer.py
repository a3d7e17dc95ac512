#!/usr/bin/env python3
"""A consumer that applies each event once, and once more each time that it is replayed.

It keeps its state in the database that DATABASE_URL names, in the tables of schema.sql.
"""

import argparse
import os
import signal
import sys
from contextlib import closing

import psycopg
from confluent_kafka import Consumer, KafkaException, Message


def add_to_inbox(db: psycopg.Connection, name: str) -> bool:
    """Returns False if the inbox already has this name."""
    sql = "INSERT INTO inbox (name) VALUES (%s) ON CONFLICT DO NOTHING"
    return db.execute(sql, [name]).rowcount == 1


def should_apply(db: psycopg.Connection, record: Message) -> bool:
    # Of several headers with one name, dict() keeps the last, which is walpost's.
    headers = {name: text(value) for name, value in dict(record.headers() or []).items()}
    place = f"{record.topic()}/{record.partition()}/{record.offset()}"
    event_id = headers.get("id") or place
    is_new = add_to_inbox(db, event_id)
    if headers.get("walpost-replay") == "replay":
        # Someone asked for this record, so it is a duplicate only if we read it twice.
        return add_to_inbox(db, f"{event_id} replayed at {place}")
    return is_new


def apply(db: psycopg.Connection, record: Message) -> None:
    """Your own work goes here."""
    sql = "INSERT INTO order_history (order_id, event) VALUES (%s, %s)"
    db.execute(sql, [text(record.key()), text(record.value())])


def text(value: str | bytes | None) -> str | None:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def consume(consumer: Consumer, db: psycopg.Connection) -> None:
    while True:
        record = consumer.poll(1)
        if record is None:
            continue
        if error := record.error():
            if error.fatal():
                raise KafkaException(error)
            print(error.str(), file=sys.stderr)
            continue
        # The inbox and the work commit together, and only then may the offset be committed.
        with db.transaction():
            if is_applied := should_apply(db, record):
                apply(db, record)
        consumer.store_offsets(record)
        print("applied" if is_applied else "dropped", text(record.key()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brokers", required=True)
    parser.add_argument("--topic", required=True)
    parser.add_argument("--group", required=True)
    flags = parser.parse_args()
    settings = {
        "bootstrap.servers": flags.brokers,
        "group.id": flags.group,
        "auto.offset.reset": "earliest",
        "enable.auto.offset.store": False,
        "isolation.level": "read_committed",
    }
    # Closing the consumer hands its partitions to the rest of the group at once.
    for stop in signal.SIGINT, signal.SIGTERM:
        signal.signal(stop, lambda *_: sys.exit())
    with (
        psycopg.connect(os.environ.get("DATABASE_URL", ""), autocommit=True) as db,
        closing(Consumer(settings)) as consumer,
    ):
        consumer.subscribe([flags.topic])
        consume(consumer, db)


if __name__ == "__main__":
    main()
