-- Version 4: a horizon does not travel by logical replication.
UPDATE walpost.schema_version SET version = 4;

-- A subscriber numbers its transactions itself, so its publisher's horizon says nothing of its rows.
CREATE FUNCTION walpost.forget_horizon()
RETURNS trigger LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
BEGIN
    NEW.horizon := NULL;
    RETURN NEW;
END
$function$;
REVOKE ALL ON FUNCTION walpost.forget_horizon FROM PUBLIC;

CREATE TRIGGER replicated BEFORE INSERT OR UPDATE ON walpost.pipelines FOR EACH ROW EXECUTE FUNCTION walpost.forget_horizon();
CREATE TRIGGER replicated BEFORE INSERT OR UPDATE ON walpost.progress FOR EACH ROW EXECUTE FUNCTION walpost.forget_horizon();
ALTER TABLE walpost.pipelines ENABLE REPLICA TRIGGER replicated;
ALTER TABLE walpost.progress ENABLE REPLICA TRIGGER replicated;
