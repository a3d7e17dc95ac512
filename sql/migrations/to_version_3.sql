-- Version 3: the horizon, and gaps.
UPDATE walpost.schema_version SET version = 3;

ALTER TABLE walpost.pipelines
    -- While this says why, nothing streams and nothing is detached. Only `walpost recover` clears it.
    ADD gap text,
    -- Whether the slot is a failover slot, which its successor must be too. NULL before Postgres 17.
    ADD failover boolean,
    -- The last leader's flags that shape a record. With others, `recover` would look in the wrong place.
    ADD layout text,
    -- The condition of `init --backfill`, if the pipeline began with one.
    ADD backfill text;

ALTER TABLE walpost.progress
    -- Takes over from the pipeline's first horizon.
    ADD horizon xid8,
    -- The row's own xmin, for as long as no dump and restore has renumbered the transactions.
    ADD noted_by xid8;

UPDATE walpost.pipelines SET failover = (to_jsonb(s) ->> 'failover')::bool
FROM pg_replication_slots s WHERE slot_name = slot;

-- A record inherits its slot's parked events, so its positions must sort after theirs.
CREATE FUNCTION walpost.complete_record()
RETURNS trigger LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
BEGIN
    NEW.failover := (SELECT to_jsonb(s) ->> 'failover' FROM pg_replication_slots s WHERE slot_name = NEW.slot)::bool;
    NEW.epoch := greatest(NEW.epoch, (SELECT ('x' || left(newest, 4))::bit(16)::int FROM walpost.parking WHERE slot = NEW.slot));
    RETURN NEW;
END
$function$;
CREATE TRIGGER complete BEFORE INSERT ON walpost.pipelines FOR EACH ROW EXECUTE FUNCTION walpost.complete_record();

-- As in version 1, with the horizon in the same update: another would be more WAL than the margin holds.
DROP FUNCTION walpost.note_progress;
CREATE FUNCTION walpost.note_progress(
    pipeline_id uuid, walsender int, mode text, reached pg_lsn, is_last boolean,
    new_horizon xid8 DEFAULT NULL, new_layout text DEFAULT NULL)
RETURNS boolean LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $function$
    WITH led AS (
        SELECT p.id FROM walpost.pipelines p
        JOIN pg_replication_slots s ON s.slot_name = p.slot AND s.active_pid = walsender
        JOIN pg_stat_get_activity(walsender) a ON pg_get_userbyid(a.usesysid) = session_user
        WHERE p.id = pipeline_id AND p.gap IS NULL
    ), switched AS (
        UPDATE walpost.pipelines SET delivery = mode, layout = new_layout
        WHERE id IN (TABLE led) AND (delivery, layout) IS DISTINCT FROM (mode, new_layout)
    )
    UPDATE walpost.progress
    SET ceiling = CASE WHEN is_last THEN greatest(ceiling - margin, reached)
                       ELSE greatest(ceiling, reached + margin) END,
        horizon = greatest(horizon, new_horizon), noted_by = pg_current_xact_id()
    FROM (SELECT 224 * count(*) FROM pg_replication_slots WHERE active AND plugin = 'pgoutput') slots(margin)
    WHERE pipeline IN (TABLE led) RETURNING true
$function$;

-- Whether the caller is this schema's owner, or may replicate, and so could read every event and drop the slot anyway.
CREATE FUNCTION walpost.is_trusted()
RETURNS boolean LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $function$
    SELECT (rolreplication OR pg_has_role(oid, current_user, 'MEMBER') OR pg_has_role(oid, to_regrole('rds_replication'), 'USAGE')) IS TRUE
    FROM pg_roles WHERE rolname = session_user
$function$;

CREATE FUNCTION walpost.require_trust()
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
BEGIN
    IF walpost.is_trusted() IS NOT TRUE THEN
        RAISE insufficient_privilege USING MESSAGE = format('this takes role %I, or one with REPLICATION', current_user);
    END IF;
END
$function$;

-- For a gap that leaves no trace in the catalog, and that the next process could not see.
CREATE FUNCTION walpost.note_gap(slot_name text, cause text)
RETURNS void LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $function$
    SELECT walpost.require_trust();
    UPDATE walpost.pipelines SET gap = cause WHERE slot = slot_name AND gap IS NULL
$function$;

CREATE FUNCTION walpost.publication_entry(text, text)
RETURNS text LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $function$
    SELECT fingerprint FROM (
        {{>entry_of_arguments}}
    ) found
$function$;

REVOKE ALL ON FUNCTION walpost.complete_record, walpost.is_trusted, walpost.require_trust, walpost.publication_entry FROM PUBLIC;
GRANT EXECUTE ON FUNCTION walpost.note_progress, walpost.note_gap TO PUBLIC;
