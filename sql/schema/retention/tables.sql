-- Retention. The outbox that `init` makes has a partition for each day. walpost.maintain() makes new
-- partitions, detaches old ones, and drops a detached one once its rows are delivered.
--
-- In the functions of retention, `parent` is the outbox and `child` is one of its partitions.
-- `fallback` is its default partition, and `partman` is the schema that pg_partman is installed in.

-- One row for each outbox that `init` has partitioned. A partition's age counts from the end of its day.
IF old_version < 3 THEN
    CREATE TABLE walpost.retention (
        outbox       regclass PRIMARY KEY,
        detach_after interval NOT NULL,
        -- NULL means that detached partitions are never dropped.
        drop_after   interval,
        -- Each partition holds one day in this time zone.
        time_zone    text NOT NULL DEFAULT current_setting('TimeZone')
    );
    GRANT SELECT ON walpost.retention TO PUBLIC;
END IF;

-- One row for each table that holds or has held an outbox's rows. The row stays until the table is gone
-- and its events are known to be delivered. A table counts as gone unless both its oid and its name
-- match, so that walpost never mistakes another table for it.
IF old_version < 3 THEN
    CREATE TABLE walpost.partitions (
        relation regclass PRIMARY KEY,
        name     text NOT NULL,
        outbox   regclass NOT NULL,
        -- 'detached' means that walpost detached it, and 'left' that somebody else detached or dropped
        -- it. 'aside' is a former default partition, which walpost.set_aside() replaced.
        state    text NOT NULL CHECK (state IN ('attached', 'detached', 'left', 'aside')),
        -- The end of its day, for a partition that walpost detached.
        ends_at  timestamptz,
        -- The transaction and the WAL position at which walpost noted that it had left the outbox. All
        -- of its rows were committed before that transaction ended, and before that position.
        left_by  xid8,
        left_at  pg_lsn,
        -- How many of the deletes in its statistics were only walpost moving a row to another table.
        moved    bigint NOT NULL DEFAULT 0
    );
    GRANT SELECT ON walpost.partitions TO PUBLIC;
END IF;
