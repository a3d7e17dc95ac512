-- The role that runs walpost. It can stream, park and maintain, and use parked, verify and replay.
-- It can change no row of the outbox. Its password is yours to set.
IF NOT EXISTS (SELECT FROM pg_roles WHERE rolname = {{role_literal}}) THEN
    CREATE ROLE {{role}} LOGIN;
END IF;
IF to_regrole('rds_replication') IS NOT NULL THEN
    GRANT rds_replication TO {{role}};
ELSIF NOT (SELECT rolreplication FROM pg_roles WHERE rolname = {{role_literal}}) THEN
    ALTER ROLE {{role}} REPLICATION;
END IF;
EXECUTE format('GRANT CONNECT ON DATABASE %I TO %I', current_database(), {{role_literal}});
EXECUTE (SELECT format('GRANT USAGE ON SCHEMA %s TO %I', relnamespace::regnamespace, {{role_literal}})
         FROM pg_class WHERE oid = {{table_literal}}::regclass);
EXECUTE (SELECT format('GRANT SELECT ON %s TO %I', string_agg(relation::text, ', '), {{role_literal}})
         FROM (SELECT relation FROM walpost.partitions
               WHERE outbox = {{table_literal}}::regclass AND state <> 'attached' AND to_regclass(name) = relation
               UNION SELECT {{table_literal}}::regclass) readable);
GRANT SELECT ON walpost.parked, walpost.actions, walpost.outcomes TO {{role}};
GRANT EXECUTE ON FUNCTION walpost.decide TO {{role}};
-- For walpost doctor.
EXECUTE coalesce((SELECT format('GRANT USAGE ON SCHEMA %s TO %I; GRANT SELECT ON %1$s.part_config TO %2$I',
                                extnamespace::regnamespace, {{role_literal}})
                  FROM pg_extension WHERE extname = 'pg_partman'), 'SELECT');
