-- The roles of --role, which walpost runs as, and of --app-role, which the application writes events as.
-- Set their passwords yourself. Nothing is revoked, and a privilege that a role has is not granted again.
DECLARE
    relay        name := nullif({{role_literal}}, '');
    application  name := nullif({{app_role_literal}}, '');
    outbox_table regclass := {{table_literal}}::regclass;
    role_changes text[];
    -- The statements that the current role may not run.
    refused      text[] := '{}';
    command      text;
    wanted       record;
    may_grant    boolean;
    has_it       boolean;
BEGIN
    role_changes := ARRAY(
        SELECT format('CREATE ROLE %I LOGIN;', given) FROM unnest(ARRAY[relay, application]) given
        WHERE given IS NOT NULL AND given NOT IN (SELECT rolname FROM pg_roles)
    ) || ARRAY(
        -- Amazon RDS grants replication through a role.
        SELECT CASE WHEN rds IS NULL THEN format('ALTER ROLE %I REPLICATION;', relay)
                    ELSE format('GRANT %s TO %I;', rds, relay) END
        FROM to_regrole('rds_replication') rds
        WHERE relay IS NOT NULL AND NOT EXISTS (
            SELECT FROM pg_roles WHERE rolname = relay AND (rolsuper OR rolreplication OR pg_has_role(oid, rds, 'USAGE')))
    );
    -- Who may make a role or let it replicate differs between versions and services, so this just tries.
    FOREACH command IN ARRAY role_changes LOOP
        BEGIN
            EXECUTE command;
        EXCEPTION WHEN insufficient_privilege OR undefined_object THEN
            refused := refused || command;
        END;
    END LOOP;

    FOR wanted IN
        {{>init/role_privileges.sql}}
    LOOP
        EXECUTE format('SELECT has_%1$s_privilege($2, $3 || '' WITH GRANT OPTION''), has_%1$s_privilege($1, $2, $3)', wanted.kind)
        INTO may_grant, has_it USING wanted.role_oid, wanted.object, wanted.privilege;
        command := format('GRANT %s ON %s %s TO %I;', wanted.privilege, replace(wanted.kind, 'FUNCTION', 'ROUTINE'), wanted.identity, wanted.role);
        IF may_grant AND cardinality(refused) = 0 THEN
            EXECUTE command;
        ELSIF NOT (may_grant OR has_it OR wanted.is_optional) THEN
            refused := refused || command;
        END IF;
    END LOOP;

    -- The error also undoes the roles that were made, so the hint has all of them.
    IF cardinality(refused) > 0 THEN
        refused := role_changes || ARRAY(SELECT one FROM unnest(refused) one WHERE one <> ALL (role_changes));
        RAISE 'role "%" may not set up the other roles', current_user
        USING ERRCODE = 'WP001', DETAIL = 'A superuser must first run the statements in the hint.',
              HINT = array_to_string(refused, ' ');
    END IF;
END;
