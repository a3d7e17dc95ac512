-- Version 3: one round of partition maintenance.
--
-- Inserts wait at most for one try at the outbox's lock, 400 ms, and for the work under it: the last
-- rows to be moved get 200 ms, and no partition is begun after another 100 ms.
--
-- pg_partman puts pg_temp before its caller's search path. So where it is called pg_catalog is left
-- out of the path, which makes Postgres search it first.

-- Has pg_partman make and detach partitions, one at a time.
CREATE FUNCTION walpost.rotate(rule walpost.retention, fallback regclass, taken timestamptz[], may_detach boolean, partman text)
RETURNS TABLE (action text, detail text) LANGUAGE plpgsql SET search_path = pg_temp AS $function$
DECLARE
    parent   text := (SELECT nspname || '.' || relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = rule.outbox);
    ahead    int;
    wanted   timestamptz[];
    aged     regclass[];
    deadline timestamptz;
    one      record;
BEGIN
    EXECUTE format('SELECT premake FROM %s.part_config WHERE parent_table = %L', partman, parent) INTO STRICT ahead;
    wanted := ARRAY(SELECT day FROM generate_series(date_trunc('day', now()), now() + ahead * interval '1 day', '1 day') day
                    WHERE walpost.is_uncovered(rule.outbox, day) AND day <> ALL (taken));
    aged := ARRAY(SELECT child FROM walpost.ranges(rule.outbox)
                  WHERE may_detach AND upper(span) < now() - least(rule.detach_after, rule.drop_after));
    IF cardinality(wanted) + cardinality(aged) = 0 THEN
        RETURN;
    END IF;

    PERFORM walpost.lock_outbox(rule.outbox, fallback || aged);
    may_detach := may_detach AND walpost.reason_to_hold(rule.outbox) IS NULL;
    deadline := clock_timestamp() + interval '100 ms';
    FOR one IN SELECT unnest(wanted) AS day EXCEPT SELECT walpost.days_in(ARRAY[fallback]) ORDER BY 1 LOOP
        EXIT WHEN clock_timestamp() > deadline;
        EXECUTE format('SELECT %s.create_partition_time(%L, ARRAY[%L::timestamptz]%s)', partman, parent, one.day,
                       (SELECT ', p_analyze => false' FROM pg_extension WHERE extname = 'pg_partman' AND extversion LIKE '4.%'));
        RETURN QUERY SELECT 'made', child::text FROM walpost.ranges(rule.outbox) WHERE span @> one.day;
    END LOOP;
    FOR one IN SELECT child, upper(span) AS ends FROM walpost.ranges(rule.outbox) WHERE may_detach AND child = ANY (aged) ORDER BY span LOOP
        EXIT WHEN clock_timestamp() > deadline;
        EXECUTE format('SELECT %s.drop_partition_time(%L, p_retention => ''0'', p_keep_table => true, p_keep_index => true,
                                                      p_reference_timestamp => %L)', partman, parent, one.ends + interval '1 s');
        IF NOT (SELECT relispartition FROM pg_class WHERE oid = one.child) THEN
            PERFORM walpost.note_left(rule.outbox, one.child, 'detached', one.ends), walpost.share_readers(rule.outbox, one.child);
            RETURN QUERY SELECT 'detached', one.child::text;
        END IF;
    END LOOP;
    RETURN QUERY SELECT 'more', 'partitions are left for the next round' WHERE clock_timestamp() > deadline;
END
$function$;

-- All that needs the outbox's lock. A moved row gets a new xmin, so none moves while `recover` may need the old.
CREATE FUNCTION walpost.rearrange(rule walpost.retention, is_held boolean)
RETURNS TABLE (action text, detail text) LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
DECLARE
    partman  text := (SELECT extnamespace::regnamespace FROM pg_extension WHERE extname = 'pg_partman');
    fallback regclass := (SELECT nullif(partdefid, 0) FROM pg_partitioned_table WHERE partrelid = rule.outbox);
    asides   regclass[] := ARRAY(SELECT relation FROM walpost.partitions JOIN pg_class ON oid = relation
                                 WHERE outbox = rule.outbox AND state = 'aside' AND relation::text = name);
    days     timestamptz[];
BEGIN
    IF pg_relation_size(fallback) > 16 << 20 THEN
        RETURN QUERY SELECT 'set aside', walpost.set_aside(rule.outbox, fallback) WHERE NOT is_held;
        RETURN QUERY SELECT 'more', 'the rows that are set aside come back in the next rounds' WHERE NOT is_held;
        RETURN;
    END IF;
    PERFORM walpost.drop_if_empty(aside) FROM unnest(asides) aside WHERE NOT is_held;
    asides := ARRAY(SELECT oid FROM pg_class WHERE oid = ANY (asides));
    days := ARRAY(SELECT day FROM (SELECT DISTINCT walpost.days_in(fallback || asides) AS day) found
                  WHERE walpost.is_uncovered(rule.outbox, day) ORDER BY abs(extract(epoch FROM day - now())));
    IF cardinality(days) > 0 AND fallback IS NOT NULL AND NOT is_held THEN
        RETURN QUERY SELECT * FROM walpost.move_days(rule.outbox, fallback, asides, days[:3], partman);
        RETURN QUERY SELECT 'more', 'rows are left for the next round' WHERE cardinality(days) > 3 OR cardinality(asides) > 0;
    END IF;
    RETURN QUERY SELECT * FROM walpost.rotate(rule, fallback, days, NOT is_held, partman);
    PERFORM walpost.note_partitions(rule.outbox);
END
$function$;

CREATE FUNCTION walpost.maintain_as_owner(parent regclass)
RETURNS TABLE (action text, detail text) LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET lock_timeout = '400ms' SET TimeZone = 'UTC' SET DateStyle = 'ISO' SET jit = off AS $function$
DECLARE
    rule   walpost.retention;
    reason text;
    before jsonb;
BEGIN
    PERFORM walpost.require_trust();
    -- Commands that read the retained rows hold this shared.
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
    -- A commit that waits for a standby would keep its locks meanwhile.
    PERFORM set_config('synchronous_commit', 'local', true), set_config('TimeZone', coalesce(rule.time_zone, 'UTC'), true);
    PERFORM walpost.note_partitions(parent);
    reason := walpost.reason_to_hold(parent);
    IF reason IS NULL THEN
        RETURN QUERY SELECT * FROM walpost.drop_delivered(parent, rule.drop_after);
    ELSIF rule.outbox IS NOT NULL THEN
        RETURN QUERY SELECT 'held', 'nothing is detached, dropped or moved while ' || reason;
    END IF;
    IF rule.outbox IS NOT NULL THEN
        before := (SELECT jsonb_object_agg(relation::oid, pg_stat_get_xact_tuples_deleted(relation)) FROM walpost.partitions WHERE outbox = parent);
        BEGIN
            RETURN QUERY SELECT * FROM walpost.rearrange(rule, reason IS NOT NULL);
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            RETURN QUERY SELECT 'busy', 'another transaction holds a lock on the table, or has just written much to its default partition';
        END;
        UPDATE walpost.partitions SET moved = moved + pg_stat_get_xact_tuples_deleted(relation) - value::bigint
        FROM jsonb_each(before) WHERE relation = key::oid AND pg_stat_get_xact_tuples_deleted(relation) > value::bigint;
    END IF;
END
$function$;

-- The routine to call, in a transaction of its own. With one partitioned outbox it needs no argument.
-- It has no search path of its own, so that it can give the caller's back: pg_partman overwrites that.
CREATE FUNCTION walpost.maintain(outbox regclass DEFAULT NULL)
RETURNS TABLE (action text, detail text) LANGUAGE plpgsql AS $function$
DECLARE
    path    text := pg_catalog.current_setting('search_path');
    managed regclass[] := ARRAY(SELECT r.outbox FROM walpost.retention r JOIN pg_catalog.pg_class c ON c.oid = r.outbox);
BEGIN
    IF outbox IS NULL AND pg_catalog.cardinality(managed) <> 1 THEN
        RAISE 'init has partitioned % outboxes here: name one, as in walpost.maintain(''outbox'')', pg_catalog.cardinality(managed);
    END IF;
    RETURN QUERY SELECT * FROM walpost.maintain_as_owner(coalesce(outbox, managed[1]));
    PERFORM pg_catalog.set_config('search_path', path, false);
END
$function$;

REVOKE ALL ON FUNCTION walpost.rotate, walpost.rearrange FROM PUBLIC;
GRANT EXECUTE ON FUNCTION walpost.maintain, walpost.maintain_as_owner TO PUBLIC;
