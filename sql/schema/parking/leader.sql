-- Version 2: how a leader reaches the parked events, with no privilege on their tables.
--
-- A walsender runs ahead of its reader, and lets go of the slot at an error. What came before the
-- error must still be parked, so it leads for as long as it is connected and has no successor.
CREATE FUNCTION walpost.require_leader(pipeline_id uuid, walsender int, last_leader int)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
BEGIN
    PERFORM FROM walpost.pipelines p
    JOIN walpost.parking k ON k.slot = p.slot
    JOIN pg_replication_slots s ON s.slot_name = p.slot
    JOIN pg_stat_get_wal_senders() w ON w.pid = walsender
    JOIN pg_stat_get_activity(walsender) a ON pg_get_userbyid(a.usesysid) = session_user
    WHERE p.id = pipeline_id AND coalesce(s.active_pid = walsender, k.leader = last_leader);
    IF NOT FOUND THEN
        RAISE object_in_use USING MESSAGE = 'the caller does not hold the slot';
    END IF;
END
$function$;

-- The first row of each unit, at one probe of the index each.
CREATE FUNCTION walpost.first_parked(pipeline_id uuid)
RETURNS TABLE (unit bytea, since text, is_stuck boolean)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $function$
    WITH RECURSIVE head AS (
        (SELECT unit, position, is_stuck FROM walpost.parked WHERE pipeline = pipeline_id ORDER BY 1, 2 LIMIT 1)
        UNION ALL
        SELECT next.* FROM head, LATERAL (
            SELECT unit, position, is_stuck FROM walpost.parked
            WHERE pipeline = pipeline_id AND unit > head.unit ORDER BY 1, 2 LIMIT 1) next
    )
    TABLE head
$function$;

-- What a new leader must know: each unit, and each outcome that could stream again. The lock waits
-- for a former leader's last write, and any later one fails its check. `last_leader` is as the caller
-- read it before it took the slot.
CREATE FUNCTION walpost.take_parking(pipeline_id uuid, walsender int, last_leader int, streams_from text)
RETURNS TABLE (kind text, at_position text, detail text)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $function$
DECLARE
    slot_name text := (SELECT slot FROM walpost.pipelines WHERE id = pipeline_id);
    found_row walpost.parking;
BEGIN
    INSERT INTO walpost.parking (pipeline, slot) VALUES (pipeline_id, slot_name) ON CONFLICT DO NOTHING;
    SELECT * INTO STRICT found_row FROM walpost.parking WHERE slot = slot_name FOR UPDATE;
    PERFORM walpost.require_leader(pipeline_id, walsender, last_leader);
    UPDATE walpost.parking SET leader = walsender WHERE slot = slot_name;
    IF found_row.pipeline <> pipeline_id THEN
        UPDATE walpost.parked SET pipeline = pipeline_id WHERE pipeline = found_row.pipeline;
        UPDATE walpost.outcomes SET pipeline = pipeline_id WHERE pipeline = found_row.pipeline;
        UPDATE walpost.actions SET pipeline = pipeline_id WHERE pipeline = found_row.pipeline;
        UPDATE walpost.parking SET pipeline = pipeline_id, settled = NULL, leeway = DEFAULT WHERE slot = slot_name
        RETURNING * INTO found_row;
    END IF;
    RETURN QUERY
        SELECT CASE WHEN is_stuck THEN 'stuck' ELSE 'released' END, since, encode(unit, 'hex')
        FROM walpost.first_parked(pipeline_id)
        UNION ALL
        SELECT outcome, position COLLATE "default", cause FROM walpost.outcomes
        WHERE pipeline = pipeline_id AND position >= streams_from AND position > coalesce(found_row.settled, '');
END
$function$;

-- The next rows that nothing stuck comes before: of at most 100 units, 5,000 rows and `most_bytes`.
CREATE FUNCTION walpost.read_parked(pipeline_id uuid, walsender int, most_bytes bigint)
RETURNS SETOF walpost.parked
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $function$
    SELECT walpost.require_leader(pipeline_id, walsender, walsender);
    WITH ready AS (
        SELECT unit FROM walpost.first_parked(pipeline_id) WHERE NOT is_stuck ORDER BY since COLLATE "C" LIMIT 100
    ), next AS (
        SELECT p.*, bool_or(is_stuck) OVER (PARTITION BY p.unit ORDER BY position) AS is_held,
               length(topic) + length(headers) + coalesce(length(key), 0)
               + coalesce(length(payload), 0) + coalesce(length(replacement), 0) AS size
        -- As a range and sorted by unit, so that no plan walks through other units' rows.
        FROM ready, LATERAL (
            SELECT * FROM walpost.parked WHERE pipeline = pipeline_id AND unit BETWEEN ready.unit AND ready.unit
            ORDER BY unit, position LIMIT (SELECT 5000 / greatest(count(*), 1) FROM ready)) p
    )
    SELECT pipeline, position, unit, topic, key, event_id, headers, payload, is_stuck, cause, flaw, action, replacement, parked_at
    FROM (SELECT *, sum(size) OVER (ORDER BY position) - size AS before FROM next WHERE NOT is_held) page
    WHERE before < most_bytes
$function$;

-- Bytes come in hex. `released` has the last released position of each unit. A split moves a key out
-- of its topic's unit. `emptied` lists units that have lost their last row.
CREATE FUNCTION walpost.write_parking(
    pipeline_id uuid, walsender int, reached text, released text[], events json, dropped json, splits json, stuck json,
    new_leeway pg_lsn[], OUT new_revision bigint, OUT new_settled text, OUT has_work boolean, OUT emptied text, OUT new_rows bigint)
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET jit = off SET plan_cache_mode = force_custom_plan AS $function$
DECLARE
    touched bytea[];
    last_parked text;
    last_dropped text;
    one record;
BEGIN
    PERFORM FROM walpost.parking WHERE pipeline = pipeline_id FOR UPDATE;
    PERFORM walpost.require_leader(pipeline_id, walsender, walsender);

    WITH added AS (
        INSERT INTO walpost.parked (pipeline, position, unit, topic, key, event_id, headers, payload, is_stuck, cause, flaw)
        SELECT pipeline_id, position, decode(unit, 'hex'), decode(topic, 'hex'), decode(key, 'hex'), decode(id, 'hex'),
               decode(headers, 'hex'), decode(payload, 'hex'), cause IS NOT NULL, cause, flaw
        FROM json_to_recordset(events)
             e(position text, unit text, topic text, key text, id text, headers text, payload text, cause text, flaw text)
        ON CONFLICT DO NOTHING RETURNING unit, position
    )
    SELECT array_agg(DISTINCT unit), max(position), count(*) INTO touched, last_parked, new_rows FROM added;

    WITH added AS (
        INSERT INTO walpost.outcomes (pipeline, position, topic, key, event_id, outcome, cause)
        SELECT pipeline_id, position, decode(topic, 'hex'), decode(key, 'hex'), decode(id, 'hex'), outcome, cause
        FROM json_to_recordset(dropped) d(position text, topic text, key text, id text, outcome text, cause text)
        WHERE NOT EXISTS (SELECT FROM walpost.parked p WHERE (p.pipeline, p.position) = (pipeline_id, d.position))
        ON CONFLICT (pipeline, position) DO UPDATE SET outcome = excluded.outcome, cause = excluded.cause
        RETURNING position
    )
    SELECT max(position) INTO last_dropped FROM added;

    FOR one IN SELECT unit, position FROM walpost.parked WHERE pipeline = pipeline_id AND position = ANY (released) LOOP
        WITH gone AS (
            DELETE FROM walpost.parked WHERE pipeline = pipeline_id AND unit = one.unit AND position <= one.position
            RETURNING position, topic, key, event_id, action, cause, replacement IS NOT NULL AS is_replaced
        )
        INSERT INTO walpost.outcomes (pipeline, position, topic, key, event_id, outcome, cause)
        SELECT pipeline_id, position, topic, key, event_id, replace(action, 'send', 'replace'), cause
        FROM gone WHERE action <> 'send' OR is_replaced ON CONFLICT DO NOTHING;
        touched := touched || one.unit;
        reached := greatest(reached COLLATE "C", one.position);
    END LOOP;

    FOR one IN SELECT * FROM json_to_recordset(splits) s(position text, key text, old text, new text) LOOP
        UPDATE walpost.parked SET unit = decode(one.new, 'hex')
        WHERE pipeline = pipeline_id AND unit = decode(one.old, 'hex')
          AND (key = decode(one.key, 'hex') OR position = one.position);
        touched := touched || decode(one.old, 'hex') || decode(one.new, 'hex');
    END LOOP;

    FOR one IN SELECT * FROM json_to_recordset(stuck) s(position text, cause text) LOOP
        UPDATE walpost.parked SET is_stuck = true, cause = one.cause
        WHERE pipeline = pipeline_id AND position = one.position;
    END LOOP;

    SELECT bool_or(NOT is_stuck), string_agg(encode(wanted, 'hex'), ' ') FILTER (WHERE is_stuck IS NULL)
    INTO has_work, emptied
    FROM unnest(touched) wanted LEFT JOIN LATERAL (
        SELECT is_stuck FROM walpost.parked WHERE pipeline = pipeline_id AND unit BETWEEN wanted AND wanted
        ORDER BY unit, position LIMIT 1) head ON true;

    UPDATE walpost.parking
    SET revision = revision + 1, settled = greatest(settled, reached), newest = greatest(newest, last_parked, last_dropped),
        leeway = new_leeway
    WHERE pipeline = pipeline_id RETURNING revision, settled INTO STRICT new_revision, new_settled;
END
$function$;

REVOKE ALL ON FUNCTION walpost.require_leader, walpost.first_parked FROM PUBLIC;
-- Each of them serves only a role with a replication connection, which can read every event anyway.
GRANT EXECUTE ON FUNCTION walpost.take_parking, walpost.read_parked, walpost.write_parking TO PUBLIC;
