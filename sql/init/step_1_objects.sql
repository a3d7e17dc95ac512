-- Step 1 of 2: the table, the publication and walpost's schema. What exists is left as it is.
DO $walpost$
DECLARE
    is_new boolean := to_regclass({{table_literal}}) IS NULL;
BEGIN
    PERFORM set_config('lock_timeout', {{lock_timeout}}, true);

    IF is_new THEN
        {{>outbox}}
    END IF;

    -- Before any row is written: an existing slot cannot pass a change older than its publication.
    IF NOT EXISTS (SELECT FROM pg_publication WHERE pubname = {{publication_literal}}) THEN
        {{>publication}}
    END IF;

    IF to_regclass('walpost.schema_version') IS NULL THEN
        {{>schema}}
    END IF;

    {{>upgrades}}

    IF is_new THEN
        {{>partitions}}
    END IF;

    {{>ages}}

    {{>role}}
END
$walpost$;
