-- Step 1 of 2: the table, the publication and walpost's schema. What exists is left as it is.
DO $walpost$
BEGIN
    PERFORM set_config('lock_timeout', {{lock_timeout}}, true);

    IF to_regclass({{table_literal}}) IS NULL THEN
        {{>outbox}}
        {{>partitions}}
    END IF;

    IF NOT EXISTS (SELECT FROM pg_publication WHERE pubname = {{publication_literal}}) THEN
        {{>publication}}
    END IF;

    IF to_regclass('walpost.schema_version') IS NULL THEN
        {{>schema}}
    END IF;
END
$walpost$;
