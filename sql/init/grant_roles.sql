-- The part of step 1 that sets up the roles. For a recorded pipeline `init` runs it before its checks, because
-- the application must be able to write while a gap is open, as one is after a restore.
DO $walpost$
BEGIN
    {{>init/role.sql}}
END
$walpost$;
