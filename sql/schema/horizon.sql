-- Version 4: a horizon does not travel by logical replication.
UPDATE walpost.schema_version SET version = 4;

-- A subscriber numbers its transactions itself, so its publisher's horizon says nothing of its rows.
CREATE FUNCTION walpost.forget_horizon()
RETURNS trigger LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
BEGIN
    IF TG_TABLE_NAME = 'pipelines' THEN
        UPDATE walpost.pipelines SET horizon = NULL WHERE id = NEW.id;
    ELSE
        UPDATE walpost.progress SET horizon = NULL WHERE pipeline = NEW.pipeline;
    END IF;
    RETURN NULL;
END
$function$;
REVOKE ALL ON FUNCTION walpost.forget_horizon FROM PUBLIC;

-- A BEFORE trigger locks the row even where it does not fire. That is WAL, and more than note_progress's margin holds.
CREATE TRIGGER replicated AFTER INSERT OR UPDATE ON walpost.pipelines
    FOR EACH ROW WHEN (NEW.horizon IS NOT NULL) EXECUTE FUNCTION walpost.forget_horizon();
CREATE TRIGGER replicated AFTER INSERT OR UPDATE ON walpost.progress
    FOR EACH ROW WHEN (NEW.horizon IS NOT NULL) EXECUTE FUNCTION walpost.forget_horizon();
ALTER TABLE walpost.pipelines ENABLE REPLICA TRIGGER replicated;
ALTER TABLE walpost.progress ENABLE REPLICA TRIGGER replicated;
