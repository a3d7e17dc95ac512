-- Retention. The outbox that `init` makes has a partition for each day. walpost.maintain() makes new
-- partitions, detaches old ones, and drops a detached one once its rows are delivered. From any other
-- outbox it deletes old delivered rows, if `init --delete-after` has asked for that.
--
-- In the functions of retention, `parent` is the outbox and `child` is one of its partitions.
-- `fallback` is its default partition, and `partman` is the schema that pg_partman is installed in.

-- One row for each outbox that `init` has partitioned, or has given a --delete-after. A partition's age
-- counts from the end of its day.
IF 'retention' = ANY (new_tables) THEN
    CREATE TABLE walpost.retention (
        outbox         regclass PRIMARY KEY,
        -- NULL means that `init` did not partition the outbox.
        detach_after   interval,
        -- NULL means that detached partitions are never dropped.
        drop_after     interval,
        -- Each partition holds one day in this time zone.
        time_zone      text NOT NULL DEFAULT current_setting('TimeZone'),
        -- The outbox's name in pg_partman's part_config, which is the name that it had at the last round.
        partman_name   text,

        -- NULL means that rows are never deleted. The columns below are about deleting them.
        delete_after   interval,
        -- The values of --time-column, --time-unit and --time-zone. Without a `column_zone`, a time that
        -- has no zone must be old enough both in UTC and in `time_zone`.
        time_column    text,
        time_unit      text,
        column_zone    text,
        -- walpost.delivered_below() explains these. `next_waits_for` is the position of a parked event.
        -- The horizons hold only for the pipelines and epochs that `horizons_of` lists.
        safe_horizon   xid8,
        next_horizon   xid8,
        next_waits_for text COLLATE "C",
        horizons_of    text,
        -- Where walpost.delete_batch() goes on, whether its present pass reads a large table from end to
        -- end, and when the last such pass ended.
        next_leaf      oid,
        next_block     bigint,
        is_long_pass   boolean NOT NULL DEFAULT false,
        scanned_at     timestamptz,
        -- By each table's oid, how many of the deletes in its statistics were walpost's, and what
        -- statistics_reset.sql gave when they were counted.
        own_deletes    jsonb NOT NULL DEFAULT '{}',
        counted_in     text
    );
    GRANT SELECT ON walpost.retention TO PUBLIC;
END IF;

-- One row for each table that holds or has held an outbox's rows. The row stays until the table is gone
-- and its events are known to be delivered. A table counts as gone unless both its oid and its name
-- match, so that walpost never mistakes another table for it. known_partitions.sql has the one exception.
IF 'partitions' = ANY (new_tables) THEN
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
