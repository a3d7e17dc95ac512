-- Keeps a horizon from being copied by logical replication. A horizon is a transaction id, and a
-- subscriber numbers its own transactions, so the publisher's horizon says nothing about its rows.

CREATE OR REPLACE FUNCTION walpost.forget_horizon()
RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
BEGIN
    IF TG_TABLE_NAME = 'pipelines' THEN
        UPDATE walpost.pipelines SET horizon = NULL WHERE id = NEW.id;
    ELSE
        UPDATE walpost.progress SET horizon = NULL WHERE pipeline = NEW.pipeline;
    END IF;
    RETURN NULL;
END
$function$;

-- These must be AFTER triggers. A BEFORE trigger locks the row even when it does not fire, and that
-- lock writes more WAL than the margin in walpost.note_progress() allows for.
CREATE OR REPLACE TRIGGER replicated AFTER INSERT OR UPDATE ON walpost.pipelines
    FOR EACH ROW WHEN (NEW.horizon IS NOT NULL) EXECUTE FUNCTION walpost.forget_horizon();
CREATE OR REPLACE TRIGGER replicated AFTER INSERT OR UPDATE ON walpost.progress
    FOR EACH ROW WHEN (NEW.horizon IS NOT NULL) EXECUTE FUNCTION walpost.forget_horizon();

-- A replica trigger fires only for changes that a subscription applies.
ALTER TABLE walpost.pipelines ENABLE REPLICA TRIGGER replicated;
ALTER TABLE walpost.progress ENABLE REPLICA TRIGGER replicated;
