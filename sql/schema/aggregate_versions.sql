-- Version numbers for applications, which put them in the outbox's aggregate_version column.

-- The last version given to each aggregate.
IF 'aggregate_versions' = ANY (new_tables) THEN
    CREATE TABLE walpost.aggregate_versions (
        aggregate text PRIMARY KEY,
        version   bigint NOT NULL
    );
END IF;

-- Returns the aggregate's next version, starting at 1. The aggregate's row stays locked until the
-- caller's transaction ends, so versions follow commit order, and a rollback skips no number.
CREATE OR REPLACE FUNCTION walpost.next_version(aggregate text)
RETURNS bigint
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $function$
    SELECT walpost.require_grant('walpost.next_version(text)', or_writes_events => true);

    INSERT INTO walpost.aggregate_versions AS v VALUES (next_version.aggregate, 1)
    ON CONFLICT (aggregate) DO UPDATE SET version = v.version + 1
    RETURNING version
$function$;
