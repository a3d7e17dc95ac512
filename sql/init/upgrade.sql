-- The part of step 1 that upgrades or mends the walpost schema. `init` runs it before it checks the pipeline,
-- because a pipeline with a gap fails those checks, and `walpost recover` needs the upgraded schema.
DO $walpost$
BEGIN
    PERFORM set_config('lock_timeout', {{lock_timeout}}, true);

    {{>init/install_schema.sql}}
END
$walpost$;
