-- One round of partition maintenance. Start reading at walpost.maintain(), at the end of this file.
-- Each function returns a row of `action` and `detail` for each thing that it did or could not do.
-- `rule` is the outbox's row in walpost.retention.
--
-- The application's inserts wait for at most one attempt to lock the outbox, which may take 400 ms, and
-- for the work done under the lock. That work is bounded too: moving the last rows may take 200 ms, and
-- no further partition is made or detached after another 100 ms.

-- Has pg_partman make the coming days' partitions and detach the old ones, one at a time. It makes none
-- for the days in `taken`, whose rows must first be moved out of the default partition.
--
-- pg_partman puts pg_temp in front of its caller's search path. This function therefore leaves pg_catalog
-- out of its path, which makes Postgres search pg_catalog first.
CREATE OR REPLACE FUNCTION walpost.rotate(
    rule walpost.retention, fallback regclass, taken timestamptz[], may_detach boolean, partman text)
RETURNS TABLE (action text, detail text)
LANGUAGE plpgsql SET search_path = pg_temp AS $function$
DECLARE
    parent         text := (SELECT nspname || '.' || relname
                            FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = rule.outbox);
    days_ahead     int;
    missing_days   timestamptz[];
    old_partitions regclass[];
    deadline       timestamptz;
    item           record;
BEGIN
    EXECUTE format('SELECT premake FROM %s.part_config WHERE parent_table = %L', partman, parent) INTO STRICT days_ahead;
    missing_days := ARRAY(
        SELECT day FROM generate_series(date_trunc('day', now()), now() + days_ahead * interval '1 day', '1 day') day
        WHERE walpost.is_uncovered(rule.outbox, day) AND day <> ALL (taken));
    old_partitions := ARRAY(
        SELECT child FROM walpost.ranges(rule.outbox)
        WHERE may_detach AND upper(span) < now() - least(rule.detach_after, rule.drop_after));
    IF cardinality(missing_days) + cardinality(old_partitions) = 0 THEN
        RETURN;
    END IF;

    PERFORM walpost.lock_outbox(rule.outbox, fallback || old_partitions);
    -- Before the lock was held, a gap may have opened, or rows may have reached the default partition.
    may_detach := may_detach AND walpost.reason_to_hold(rule.outbox) IS NULL;
    deadline := clock_timestamp() + interval '100 ms';
    FOR item IN SELECT unnest(missing_days) AS day EXCEPT SELECT walpost.days_in(ARRAY[fallback]) ORDER BY 1 LOOP
        EXIT WHEN clock_timestamp() > deadline;
        EXECUTE format(
            'SELECT %s.create_partition_time(%L, ARRAY[%L::timestamptz]%s)', partman, parent, item.day,
            (SELECT ', p_analyze => false' FROM pg_extension WHERE extname = 'pg_partman' AND extversion LIKE '4.%'));
        RETURN QUERY SELECT 'made', child::text FROM walpost.ranges(rule.outbox) WHERE span @> item.day;
    END LOOP;
    FOR item IN
        SELECT child, upper(span) AS ends FROM walpost.ranges(rule.outbox)
        WHERE may_detach AND child = ANY (old_partitions) ORDER BY span
    LOOP
        EXIT WHEN clock_timestamp() > deadline;
        -- Despite its name, this only detaches, because of p_keep_table.
        EXECUTE format(
            'SELECT %s.drop_partition_time(%L, p_retention => ''0'', p_keep_table => true, p_keep_index => true,
                                           p_reference_timestamp => %L)',
            partman, parent, item.ends + interval '1 s');
        IF NOT (SELECT relispartition FROM pg_class WHERE oid = item.child) THEN
            PERFORM walpost.note_left(rule.outbox, item.child, 'detached', item.ends),
                    walpost.share_readers(rule.outbox, item.child);
            RETURN QUERY SELECT 'detached', item.child::text;
        END IF;
    END LOOP;
    RETURN QUERY SELECT 'more', 'partitions are left for the next round' WHERE clock_timestamp() > deadline;
END
$function$;

-- Does all the work that needs the outbox's lock: it empties the default partition, and then makes and
-- detaches partitions. `is_held` says that walpost.reason_to_hold() gave a reason. No row is moved then,
-- because a moved row gets a new xmin, and `walpost recover` may need the old one.
CREATE OR REPLACE FUNCTION walpost.rearrange(rule walpost.retention, is_held boolean)
RETURNS TABLE (action text, detail text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
DECLARE
    partman           text := (SELECT extnamespace::regnamespace FROM pg_extension WHERE extname = 'pg_partman');
    default_partition regclass := (SELECT nullif(partdefid, 0) FROM pg_partitioned_table WHERE partrelid = rule.outbox);
    former_defaults   regclass[] := ARRAY(SELECT relation FROM walpost.partitions JOIN pg_class ON oid = relation
                                          WHERE outbox = rule.outbox AND state = 'aside' AND relation::text = name);
    days              timestamptz[];
BEGIN
    -- A default partition of over 16 MiB is too slow to scan while inserts wait.
    IF pg_relation_size(default_partition) > 16 << 20 THEN
        RETURN QUERY SELECT 'set aside', walpost.set_aside(rule.outbox, default_partition) WHERE NOT is_held;
        RETURN QUERY SELECT 'more', 'the rows that are set aside come back in the next rounds' WHERE NOT is_held;
        RETURN;
    END IF;
    PERFORM walpost.drop_if_empty(aside) FROM unnest(former_defaults) aside WHERE NOT is_held;
    former_defaults := ARRAY(SELECT oid FROM pg_class WHERE oid = ANY (former_defaults));

    -- Each round moves three days, starting with those nearest to today.
    days := ARRAY(
        SELECT day FROM (SELECT DISTINCT walpost.days_in(default_partition || former_defaults) AS day) days_with_rows
        WHERE walpost.is_uncovered(rule.outbox, day) ORDER BY abs(extract(epoch FROM day - now())));
    IF cardinality(days) > 0 AND default_partition IS NOT NULL AND NOT is_held THEN
        RETURN QUERY SELECT * FROM walpost.move_days(rule.outbox, default_partition, former_defaults, days[:3], partman);
        RETURN QUERY SELECT 'more', 'rows are left for the next round'
                     WHERE cardinality(days) > 3 OR cardinality(former_defaults) > 0;
    END IF;
    RETURN QUERY SELECT * FROM walpost.rotate(rule, default_partition, days, NOT is_held, partman);
    PERFORM walpost.note_partitions(rule.outbox);
END
$function$;

-- Runs the round with the privileges of the schema's owner, who must also own the outbox. For an outbox
-- that `init` did not partition, it only keeps walpost.partitions up to date.
CREATE OR REPLACE FUNCTION walpost.maintain_as_owner(parent regclass)
RETURNS TABLE (action text, detail text)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET lock_timeout = '400ms' SET TimeZone = 'UTC' SET DateStyle = 'ISO' SET jit = off AS $function$
DECLARE
    rule           walpost.retention;
    hold_reason    text;
    deletes_before jsonb;
BEGIN
    PERFORM walpost.require_trust();
    -- The commands that read the outbox's rows, such as `walpost verify`, hold this lock in shared mode.
    IF NOT pg_try_advisory_xact_lock(hashtext('walpost maintain'), parent::oid::int) THEN
        RETURN QUERY SELECT 'busy', 'another walpost command is using the table';
        RETURN;
    END IF;
    SELECT * INTO rule FROM walpost.retention WHERE outbox = parent;
    IF NOT FOUND THEN
        RETURN QUERY SELECT 'unmanaged', format('%s is left alone, as init did not partition it', parent);
        IF NOT EXISTS (SELECT FROM walpost.pipelines_of(parent)) THEN
            RETURN;
        END IF;
    END IF;

    -- The commit must not wait for a standby, because it would keep the outbox locked while it waited.
    PERFORM set_config('synchronous_commit', 'local', true), set_config('TimeZone', coalesce(rule.time_zone, 'UTC'), true);
    PERFORM walpost.note_partitions(parent);
    hold_reason := walpost.reason_to_hold(parent);
    IF hold_reason IS NULL THEN
        RETURN QUERY SELECT * FROM walpost.drop_delivered(parent, rule.drop_after);
    ELSIF rule.outbox IS NOT NULL THEN
        RETURN QUERY SELECT 'held', 'nothing is detached, dropped or moved while ' || hold_reason;
    END IF;

    IF rule.outbox IS NOT NULL THEN
        deletes_before := (SELECT jsonb_object_agg(relation::oid, pg_stat_get_xact_tuples_deleted(relation))
                           FROM walpost.partitions WHERE outbox = parent);
        BEGIN
            RETURN QUERY SELECT * FROM walpost.rearrange(rule, hold_reason IS NOT NULL);
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            RETURN QUERY SELECT 'busy',
                'another transaction holds a lock on the table, or has just written much to its default partition';
        END;
        -- Count the deletes that moving rows caused, so that `walpost recover` does not take them for lost rows.
        UPDATE walpost.partitions SET moved = moved + pg_stat_get_xact_tuples_deleted(relation) - value::bigint
        FROM jsonb_each(deletes_before)
        WHERE relation = key::oid AND pg_stat_get_xact_tuples_deleted(relation) > value::bigint;
    END IF;
END
$function$;

-- The function that the leader, `walpost maintain` and pg_cron call, in a transaction of its own. The
-- argument may be left out if `init` has partitioned only one outbox.
--
-- pg_partman overwrites the session's search path. This function sets no path of its own, so that it can
-- read the caller's and put it back.
CREATE OR REPLACE FUNCTION walpost.maintain(outbox regclass DEFAULT NULL)
RETURNS TABLE (action text, detail text)
LANGUAGE plpgsql AS $function$
DECLARE
    callers_path text := pg_catalog.current_setting('search_path');
    outboxes     regclass[] := ARRAY(SELECT r.outbox FROM walpost.retention r JOIN pg_catalog.pg_class c ON c.oid = r.outbox);
BEGIN
    IF outbox IS NULL AND pg_catalog.cardinality(outboxes) <> 1 THEN
        RAISE 'init has partitioned % outboxes here: name one, as in walpost.maintain(''outbox'')',
            pg_catalog.cardinality(outboxes);
    END IF;
    RETURN QUERY SELECT * FROM walpost.maintain_as_owner(coalesce(outbox, outboxes[1]));
    PERFORM pg_catalog.set_config('search_path', callers_path, false);
END
$function$;
