-- The role that walpost runs as. It can stream and park events, maintain the partitions, and use the
-- commands `parked`, `verify` and `replay`. It cannot change a row of the outbox. Set its password yourself.
IF NOT EXISTS (SELECT FROM pg_roles WHERE rolname = {{role_literal}}) THEN
    CREATE ROLE {{role}} LOGIN;
END IF;
-- Amazon RDS grants replication through a role.
IF to_regrole('rds_replication') IS NOT NULL THEN
    GRANT rds_replication TO {{role}};
ELSIF NOT (SELECT rolreplication FROM pg_roles WHERE rolname = {{role_literal}}) THEN
    ALTER ROLE {{role}} REPLICATION;
END IF;
EXECUTE format('GRANT CONNECT ON DATABASE %I TO %I', current_database(), {{role_literal}});
EXECUTE (SELECT format('GRANT USAGE ON SCHEMA %s TO %I', relnamespace::regnamespace, {{role_literal}})
         FROM pg_class WHERE oid = {{table_literal}}::regclass);
-- It may read the outbox, and the tables that have left the outbox.
EXECUTE (SELECT format('GRANT SELECT ON %s TO %I', string_agg(relation::text, ', '), {{role_literal}})
         FROM (SELECT relation FROM walpost.partitions
               WHERE outbox = {{table_literal}}::regclass AND state <> 'attached' AND to_regclass(name) = relation
               UNION SELECT {{table_literal}}::regclass) readable);
GRANT SELECT ON walpost.parked, walpost.actions, walpost.outcomes TO {{role}};
GRANT EXECUTE ON FUNCTION walpost.decide TO {{role}};
-- `walpost doctor` reads pg_partman's settings, if pg_partman is installed.
EXECUTE coalesce((SELECT format('GRANT USAGE ON SCHEMA %s TO %I; GRANT SELECT ON %1$s.part_config TO %2$I',
                                extnamespace::regnamespace, {{role_literal}})
                  FROM pg_extension WHERE extname = 'pg_partman'), 'SELECT');
