-- Deleting the old rows of an outbox that `init` did not partition. Start reading at
-- walpost.delete_delivered(), at the end of this file. A `leaf` is a table that holds rows: the outbox
-- itself, or a partition that its user made.
--
-- A row is deleted only if the transaction that wrote it is below the horizon of every pipeline. A row
-- keeps just the low 32 bits of that transaction's id. So every row is kept whose bits match an id from
-- the horizon to the present. A row from 2^32 transactions ago can match by chance, which only keeps it
-- until the horizon has moved on.

-- The id below which every pipeline has delivered every event of the outbox, or NULL if none is known.
--
-- src/pipeline/horizon.rs explains when a stored horizon can be compared with this cluster's ids. A
-- parked event is not delivered although the horizon has passed it, and does not say which transaction
-- wrote it. So while events are parked, a horizon waits as `next_horizon` until all the events are
-- released that were parked when it was read, and an earlier one is used meanwhile.
CREATE OR REPLACE FUNCTION walpost.delivered_below(rule walpost.retention)
RETURNS xid8
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
DECLARE
    lowest       xid8;
    present_runs text;
    first_parked text COLLATE "C";
    last_parked  text COLLATE "C";
BEGIN
    SELECT CASE WHEN bool_and(coalesce(g.xmin = noted_by::xid AND distance BETWEEN 0 AND 2000000000, false))
                THEN min(known::text::bigint)::text::xid8 END,
           string_agg(p.id || ':' || epoch, ' ' ORDER BY p.id)
    INTO lowest, present_runs
    FROM walpost.pipelines_of(rule.outbox) p LEFT JOIN walpost.progress g ON pipeline = p.id,
         coalesce(g.horizon, p.horizon) known,
         LATERAL (SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint - known::text::bigint) since(distance);
    -- These are read after the horizon, because a leader parks an event before its horizon passes it.
    SELECT min(oldest), max(newest_parked) INTO first_parked, last_parked
    FROM walpost.pipelines_of(rule.outbox) JOIN walpost.parking k USING (slot),
         LATERAL (SELECT min(position), max(position) FROM walpost.parked WHERE pipeline = k.pipeline) ends(oldest, newest_parked);

    IF rule.horizons_of IS DISTINCT FROM present_runs THEN
        rule.safe_horizon := NULL;
        rule.next_horizon := NULL;
    END IF;
    IF first_parked IS NULL THEN
        rule.safe_horizon := lowest;
        rule.next_horizon := NULL;
    ELSIF rule.next_horizon IS NULL OR first_parked > rule.next_waits_for THEN
        rule.safe_horizon := coalesce(rule.next_horizon, rule.safe_horizon);
        rule.next_horizon := lowest;
        rule.next_waits_for := last_parked;
    END IF;
    UPDATE walpost.retention
    SET (horizons_of, safe_horizon, next_horizon, next_waits_for)
        = (present_runs, rule.safe_horizon, rule.next_horizon, rule.next_waits_for)
    WHERE outbox = rule.outbox
      AND (horizons_of, safe_horizon, next_horizon, next_waits_for)
          IS DISTINCT FROM (present_runs, rule.safe_horizon, rule.next_horizon, rule.next_waits_for);
    RETURN CASE WHEN rule.safe_horizon <= lowest THEN rule.safe_horizon END;
END
$function$;

-- An SQL condition that says whether a row is older than --delete-after. It is NULL for a value that is
-- no time. Where a value leaves the moment open, the latest counts, as in src/source/row_time.rs.
CREATE OR REPLACE FUNCTION walpost.old_row_condition(rule walpost.retention)
RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $function$
    SELECT CASE typoutput
        WHEN 'timestamptz_out'::regproc THEN format('%I < %L::timestamptz', attname, cutoff)
        WHEN 'timestamp_out'::regproc THEN format('%I < %L::timestamp', attname, local_cutoff)
        WHEN 'date_out'::regproc THEN format('%I < %L::date', attname, local_cutoff::date)
        -- Without --time-unit, a number's size gives its unit. src/source/time_reading.rs has the same ranges.
        ELSE (SELECT format('CASE %s END', string_agg(format(
                         'WHEN %I >= %s AND %1$I < %3$s THEN %1$I < %4$s', attname,
                         CASE WHEN rule.time_unit IS NULL THEN smallest ELSE 1 END,
                         CASE WHEN rule.time_unit IS NULL THEN 1e10 ELSE 253402300800 END * per_second,
                         floor(extract(epoch FROM cutoff) * per_second)), ' '))
              FROM (VALUES ('seconds', 1, 1e8), ('milliseconds', 1e3, 1e11), ('microseconds', 1e6, 1e14),
                           ('nanoseconds', 1e9, 7e17)) units(unit, per_second, smallest)
              WHERE unit = coalesce(rule.time_unit, unit))
        END
    FROM pg_attribute JOIN pg_type t ON t.oid = atttypid,
         LATERAL (SELECT now() - rule.delete_after) instant(cutoff),
         least(cutoff AT TIME ZONE coalesce(rule.column_zone, 'UTC'),
               cutoff AT TIME ZONE coalesce(rule.column_zone, current_setting('TimeZone'))) local_cutoff
    WHERE attrelid = rule.outbox AND attname = rule.time_column
$function$;

-- Deletes the old and delivered rows among the few that the condition `candidates` selects. It passes over
-- rows that others have locked, and stops after 200 ms, which large payloads can take. `kept` counts the old
-- rows that may be undelivered.
CREATE OR REPLACE FUNCTION walpost.delete_among(
    leaf regclass, candidates text, is_old text, horizon xid8, OUT deleted bigint, OUT kept bigint, OUT is_finished boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
DECLARE
    deadline timestamptz := clock_timestamp() + interval '200 ms';
BEGIN
    -- The present id comes from this statement's own snapshot, so no row that it sees has a later one.
    EXECUTE format(
        'WITH old_rows(place, is_delivered) AS MATERIALIZED (
             SELECT ctid, (xmin::text::bigint - $1) & 4294967295
                          >= (SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint - $1)
             FROM ONLY %s WHERE %s AND %s
         ), gone AS (
             DELETE FROM ONLY %1$s WHERE clock_timestamp() < $2 AND ctid = ANY (ARRAY(
                 SELECT ctid FROM ONLY %1$s WHERE ctid = ANY (ARRAY(SELECT place FROM old_rows WHERE is_delivered))
                 FOR UPDATE SKIP LOCKED))
             RETURNING 1
         )
         SELECT (SELECT count(*) FROM gone), count(*) FROM old_rows WHERE NOT is_delivered',
        leaf, candidates, is_old)
    INTO deleted, kept USING horizon::text::bigint, deadline;
    is_finished := clock_timestamp() < deadline;
END
$function$;

-- Whether an index gives the leaf's rows in the order of this column.
CREATE OR REPLACE FUNCTION walpost.has_index_on(leaf regclass, column_name text)
RETURNS boolean
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $function$
    SELECT EXISTS (
        SELECT FROM pg_index JOIN pg_attribute ON (attrelid, attnum) = (indrelid, indkey[0])
        JOIN pg_opclass o ON o.oid = indclass[0] JOIN pg_am a ON a.oid = opcmethod
        -- The options 0 and 3 are ASC and DESC, each with its usual place for NULL.
        WHERE indrelid = leaf AND attname = column_name AND amname = 'btree' AND opcdefault
          AND indoption[0] IN (0, 3) AND indisvalid AND indpred IS NULL)
$function$;

-- Goes on with the pass over the outbox, from where the last batch ended, for about 100 ms or 5,000 rows.
--
-- If the time column has an index, the oldest rows are taken from it. Otherwise, or if the oldest rows have
-- to stay, the leaf is read from end to end, 16 blocks at a time. A leaf of over 128 MiB is read like that
-- only after a rest, which lasts for a tenth of --delete-after and for at most six hours.
CREATE OR REPLACE FUNCTION walpost.delete_batch(
    rule walpost.retention, horizon xid8, OUT deleted bigint, OUT kept bigint, OUT has_more boolean, OUT rests_until timestamptz)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET enable_tidscan = on SET enable_indexscan = on SET row_security = on AS $function$
DECLARE
    is_old     text := walpost.old_row_condition(rule);
    deadline   timestamptz := clock_timestamp() + interval '100 ms';
    rest_ends  timestamptz := rule.scanned_at + least(rule.delete_after / 10, interval '6 hours');
    leaf       regclass;
    -- The next block to read, or NULL while the leaf is not being read from end to end.
    block      bigint;
    blocks     bigint;
    uses_index boolean;
    is_done    boolean;
    step       record;
BEGIN
    SELECT 0, 0, false INTO deleted, kept, has_more;
    <<leaves>>
    FOR leaf IN
        SELECT oid FROM pg_class
        WHERE oid = ANY (ARRAY(SELECT relid FROM pg_partition_tree(rule.outbox)) || rule.outbox)
          AND relkind = 'r' AND oid >= coalesce(rule.next_leaf, 0) ORDER BY oid
    LOOP
        block := CASE WHEN leaf = rule.next_leaf THEN rule.next_block END;
        blocks := pg_relation_size(leaf) / current_setting('block_size')::int;
        uses_index := block IS NULL AND walpost.has_index_on(leaf, rule.time_column);
        WHILE uses_index LOOP
            step := walpost.delete_among(
                leaf, format('ctid = ANY (ARRAY(SELECT ctid FROM ONLY %s ORDER BY %I LIMIT 1000))', leaf, rule.time_column),
                is_old, horizon);
            deleted := deleted + step.deleted;
            IF step.is_finished AND step.deleted < 500 THEN
                EXECUTE format('SELECT count(*) < 1000 OR bool_or(NOT %s) FROM (SELECT %I FROM ONLY %s WHERE %2$I IS NOT NULL
                                ORDER BY 1 LIMIT 1000) oldest', is_old, rule.time_column, leaf) INTO is_done;
                kept := kept + CASE WHEN is_done THEN step.kept ELSE 0 END;
                CONTINUE leaves WHEN is_done;
                EXIT;
            END IF;
            has_more := deleted >= 5000 OR clock_timestamp() > deadline;
            EXIT leaves WHEN has_more;
        END LOOP;

        IF block IS NULL AND pg_relation_size(leaf) > 128 << 20 THEN
            IF now() < rest_ends THEN
                rests_until := rest_ends;
                CONTINUE;
            END IF;
            rule.is_long_pass := true;
        END IF;
        block := coalesce(block, 0);
        WHILE block < blocks LOOP
            step := walpost.delete_among(leaf, format('ctid >= ''(%s,0)'' AND ctid < ''(%s,0)''', block, block + 16), is_old, horizon);
            deleted := deleted + step.deleted;
            IF step.is_finished THEN
                kept := kept + step.kept;
                block := block + 16;
            END IF;
            has_more := deleted >= 5000 OR clock_timestamp() > deadline;
            EXIT leaves WHEN has_more;
        END LOOP;
    END LOOP;

    IF has_more THEN
        UPDATE walpost.retention SET next_leaf = leaf, next_block = block, is_long_pass = rule.is_long_pass
        WHERE outbox = rule.outbox;
    ELSIF rule.next_leaf IS NOT NULL OR rule.is_long_pass THEN
        UPDATE walpost.retention
        SET next_leaf = NULL, next_block = NULL, is_long_pass = false,
            scanned_at = CASE WHEN rule.is_long_pass THEN now() ELSE scanned_at END
        WHERE outbox = rule.outbox;
    END IF;
END
$function$;

-- Deletes one batch of rows. Postgres's statistics count each delete, even one that is rolled back. So this
-- stores how many of them were its own, and src/resend/lost_rows.rs takes only the others for lost rows.
CREATE OR REPLACE FUNCTION walpost.delete_delivered(rule walpost.retention)
RETURNS TABLE (action text, detail text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
DECLARE
    horizon        xid8 := walpost.delivered_below(rule);
    last_reset     text := (
        {{>statistics_reset.sql}}
    );
    deletes_before jsonb := (
        SELECT jsonb_object_agg(leaf::oid, pg_stat_get_xact_tuples_deleted(leaf))
        FROM unnest(ARRAY(SELECT relid FROM pg_partition_tree(rule.outbox)) || rule.outbox) leaf);
    counts         jsonb;
    batch          record;
BEGIN
    IF horizon IS NULL THEN
        RETURN QUERY SELECT 'kept', format('the rows of %s, until they are known to be delivered', rule.outbox);
        RETURN;
    END IF;
    BEGIN
        batch := walpost.delete_batch(rule, horizon);
        RETURN QUERY
            SELECT 'deleted', format('%s %s from %s', batch.deleted, CASE batch.deleted WHEN 1 THEN 'row' ELSE 'rows' END, rule.outbox)
            WHERE batch.deleted > 0 OR batch.has_more;
        RETURN QUERY
            SELECT 'kept', format('old rows of %s, until they are known to be delivered', rule.outbox) WHERE batch.kept > 0;
        RETURN QUERY
            SELECT 'kept', format('the rows of %s until %s, as finding the old ones means reading the whole table',
                                  rule.outbox, date_trunc('second', batch.rests_until))
            WHERE batch.rests_until IS NOT NULL;
        RETURN QUERY SELECT 'more', 'rows are left for the next round' WHERE batch.has_more;
    EXCEPTION WHEN lock_not_available OR deadlock_detected OR serialization_failure THEN
        RETURN QUERY SELECT 'busy', 'another transaction holds a lock on the table';
    END;

    -- A count is void if the statistics have been reset since it was stored, and now show fewer deletes.
    SELECT coalesce(jsonb_object_agg(key, earlier + added) FILTER (WHERE earlier + added > 0), '{}') INTO counts
    FROM jsonb_object_keys(rule.own_deletes || deletes_before) key JOIN pg_class c ON c.oid = key::oid,
         coalesce((rule.own_deletes -> key)::bigint, 0) stored,
         LATERAL (SELECT CASE WHEN rule.counted_in IS NOT DISTINCT FROM last_reset OR stored <= pg_stat_get_tuples_deleted(c.oid)
                              THEN stored ELSE 0 END,
                         coalesce(pg_stat_get_xact_tuples_deleted(c.oid) - (deletes_before -> key)::bigint, 0)) parts(earlier, added);
    UPDATE walpost.retention SET own_deletes = counts, counted_in = last_reset
    WHERE outbox = rule.outbox AND (own_deletes, counted_in) IS DISTINCT FROM (counts, last_reset);
END
$function$;
