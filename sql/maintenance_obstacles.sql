-- What would make the maintenance of an outbox fail. It reads only the catalog, and locks no table.
--
-- The first parameter is the outbox's oid. The second names its time column if maintenance deletes its
-- rows, and is NULL if maintenance manages its partitions. The third lists the tables that have left the
-- outbox and that maintenance still works on.
--
-- Each row has a `cause`, and the `fix` that a superuser runs. If the time column is the obstacle,
-- `new_column` is the column that the fix adds, and `other_column` one that may serve instead.
WITH RECURSIVE tree(id) AS (
    SELECT $1::oid UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = id
), tables AS (
    SELECT c.*, format('%I.%I', nspname, relname) AS name FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE c.oid IN (TABLE tree) OR c.oid = ANY ($3::oid[])
), outbox AS (
    SELECT * FROM tables WHERE oid = $1
), leaves AS (
    SELECT * FROM tables WHERE relkind = 'r' AND $2::text IS NOT NULL
), maintainer AS (
    -- Maintenance acts as the owner of its function. Before `init` has made that, the present role will own it.
    SELECT *, oid AS id, quote_ident(rolname) AS role, format('maintenance runs as role %I, which ', rolname) AS who
    FROM pg_roles WHERE rolname = coalesce(
        (SELECT pg_get_userbyid(proowner) FROM pg_proc JOIN pg_namespace n ON n.oid = pronamespace
         WHERE (nspname, proname) = ('walpost', 'maintain_as_owner') LIMIT 1), current_user)
), columns AS (
    SELECT attname, attnum, attnotnull, typcategory = 'D' AND typoutput::text ~ '^(date|timestamp)' AS is_time,
           typoutput::text ~ '^(int[248]out|float[48]out|numeric_out)$' AS is_number
    FROM pg_attribute JOIN pg_type t ON t.oid = atttypid WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped
), published_deletes AS (
    -- From Postgres 15 a publication can have a row filter and a column list, and from 18 generated columns.
    SELECT DISTINCT ON (l.oid, p.oid) l.name, l.relreplident, p.pubname,
           concat_ws(', ', CASE WHEN pubinsert THEN 'insert' END, CASE WHEN pubupdate THEN 'update' END,
                     CASE WHEN pubtruncate THEN 'truncate' END) AS other_actions,
           ARRAY(SELECT attname FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY (indkey)
                 WHERE indrelid = l.oid AND indisvalid AND indimmediate
                   AND CASE l.relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END) AS identity_columns,
           ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = r.prrelid
                 AND to_jsonb(r) ->> 'prqual' LIKE format('%%:varattno %s %%', attnum)) AS filtered_columns,
           (SELECT array_agg(attname) FROM pg_attribute WHERE attrelid = r.prrelid
            AND to_jsonb(r) -> 'prattrs' @> ANY (ARRAY[to_jsonb(attnum), to_jsonb(attnum::text)])) AS listed_columns,
           to_jsonb(p) ->> 'pubgencols' = 'n'
           AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = l.oid AND attgenerated <> '') AS omits_generated
    FROM leaves l
    JOIN pg_class a ON a.oid = l.oid OR a.oid IN (SELECT pg_partition_ancestors(l.oid))
    JOIN pg_publication p ON pubdelete
    LEFT JOIN pg_publication_rel r ON (prpubid, prrelid) = (p.oid, a.oid)
    WHERE puballtables OR r.oid IS NOT NULL OR EXISTS (
        SELECT FROM pg_depend target JOIN pg_depend entry USING (classid, objid)
        WHERE (target.refclassid, target.refobjid) = ('pg_namespace'::regclass, a.relnamespace)
          AND (entry.refclassid, entry.refobjid) = ('pg_publication'::regclass, p.oid))
    ORDER BY l.oid, p.oid, r.oid
)
SELECT format('table %s has no column %I that says when a row was written, so its old rows cannot be found', name, $2) AS cause,
       format('ALTER TABLE %s ADD %I timestamptz NOT NULL DEFAULT now();', name, new_column) AS fix, new_column,
       (SELECT attname::text FROM columns WHERE is_time OR is_number AND attname ~* '(_at|_ms|time|stamp)$'
        ORDER BY attname !~* 'creat|insert|occur', NOT attnotnull, NOT is_time, attnum LIMIT 1) AS other_column
FROM outbox, coalesce((SELECT 'written_at' FROM columns WHERE attname = $2), $2) new_column
WHERE $2 IS NOT NULL AND NOT EXISTS (SELECT FROM columns WHERE attname = $2 AND (is_time OR is_number))
UNION ALL
SELECT cause, fix, NULL, NULL FROM (
    -- Membership in the owner's role leaves the tables as they are. It is not to be had if the roles
    -- would be members of each other, and not to be advised if the owner is a superuser.
    SELECT format('%slacks the rights of role %I, the owner of %s', who, owner.rolname, min(t.name)),
           CASE WHEN m.rolinherit AND NOT (owner.rolsuper OR starts_with(owner.rolname, 'pg_')
                                           OR pg_has_role(owner.oid, m.id, 'MEMBER') OR pg_has_role(m.id, owner.oid, 'MEMBER'))
                THEN format('GRANT %I TO %s;', owner.rolname, role)
                ELSE string_agg(format('ALTER TABLE %s OWNER TO %s; GRANT ALL ON %1$s TO %3$I;', t.name, role, owner.rolname), ' ')
           END
    FROM maintainer m, tables t JOIN pg_roles owner ON owner.oid = relowner
    WHERE $2 IS NULL AND NOT pg_has_role(m.id, relowner, 'USAGE')
    GROUP BY who, role, m.id, m.rolinherit, owner.oid, owner.rolname, owner.rolsuper
    UNION ALL
    SELECT format('%slacks %s on schema %I', who, privilege, nspname), format('GRANT %s ON SCHEMA %I TO %s;', privilege, nspname, role)
    FROM maintainer, pg_namespace n, unnest(ARRAY['USAGE', 'CREATE']) privilege
    WHERE n.oid IN (SELECT relnamespace FROM tables WHERE privilege = 'USAGE' OR oid = $1 AND $2 IS NULL)
      AND NOT has_schema_privilege(id, n.oid, privilege)
    UNION ALL
    SELECT format('%smay not make a publication, as it must on Postgres 14', who),
           format('GRANT CREATE ON DATABASE %I TO %s;', current_database(), role)
    FROM maintainer WHERE $2 IS NULL AND current_setting('server_version_num')::int < 150000
      AND NOT has_database_privilege(id, current_database(), 'CREATE')
    UNION ALL
    SELECT CASE WHEN e.oid IS NULL THEN 'pg_partman is gone, so no partition is made' ELSE who || 'may not use pg_partman' END,
           concat(CASE WHEN e.oid IS NULL THEN 'CREATE SCHEMA IF NOT EXISTS partman; CREATE EXTENSION pg_partman SCHEMA partman; ' END,
                  format('GRANT USAGE ON SCHEMA %s TO %s; GRANT ALL ON ALL TABLES IN SCHEMA %1$s TO %2$s; '
                         'GRANT EXECUTE ON ALL ROUTINES IN SCHEMA %1$s TO %2$s;',
                         coalesce(extnamespace::regnamespace::text, 'partman'), role))
    FROM maintainer LEFT JOIN pg_extension e ON extname = 'pg_partman'
    WHERE $2 IS NULL AND (
        has_schema_privilege(id, extnamespace, 'USAGE')
        AND (SELECT bool_and(has_table_privilege(id, c.oid, privilege))
             FROM pg_class c, unnest(ARRAY['SELECT', 'INSERT', 'UPDATE']) privilege
             WHERE relnamespace = extnamespace AND (relname = 'part_config' OR (relname, privilege) = ('part_config_sub', 'SELECT')))
        AND (SELECT bool_and(has_function_privilege(id, f.oid, 'EXECUTE')) FROM pg_proc f
             WHERE pronamespace = extnamespace AND proname IN ('create_partition_time', 'check_name_length'))) IS NOT TRUE
    UNION ALL
    -- Passing over the rows that others have locked takes the privilege UPDATE.
    SELECT format('%smay not delete rows from %s', who, min(name)),
           format('GRANT SELECT, UPDATE, DELETE ON %s TO %s;', string_agg(name, ', '), role)
    FROM maintainer, leaves l
    WHERE EXISTS (SELECT FROM unnest(ARRAY['SELECT', 'UPDATE', 'DELETE']) privilege WHERE NOT has_table_privilege(id, l.oid, privilege))
    GROUP BY who, role
    UNION ALL
    SELECT format('%sis subject to the row security of %s', who, name),
           format('CREATE POLICY %I ON %s TO %s USING (true);', left('walpost_' || rolname, 63), name, role)
    FROM maintainer, leaves l
    WHERE relrowsecurity AND NOT (rolsuper OR rolbypassrls) AND (relforcerowsecurity OR NOT pg_has_role(id, relowner, 'USAGE'))
      AND NOT EXISTS (SELECT FROM pg_policy WHERE polrelid = l.oid AND polcmd = '*' AND polpermissive
                      AND polroles && ARRAY[0::oid, id] AND polqual::text LIKE '{CONST %')
    UNION ALL
    SELECT format('publication %I publishes the deletes of %s, whose replica identity does not allow that, so Postgres would refuse them',
                  pubname, name),
           CASE WHEN listed_columns IS NULL AND omits_generated IS NOT TRUE THEN format('ALTER TABLE %s REPLICA IDENTITY FULL;', name)
                ELSE format('ALTER PUBLICATION %I SET (publish = %L);', pubname, other_actions) END
    FROM published_deletes
    WHERE CASE relreplident WHEN 'f' THEN listed_columns IS NOT NULL OR omits_generated
          ELSE identity_columns = '{}' OR NOT filtered_columns <@ identity_columns OR NOT identity_columns <@ listed_columns END
    UNION ALL
    SELECT format('foreign key %I of %I.%I would keep the rows of %s from being deleted', conname, nspname, c.relname, t.name),
           format('ALTER TABLE %I.%I DROP CONSTRAINT %I;', nspname, c.relname, conname)
    FROM tables t JOIN pg_constraint ON confrelid = t.oid
    JOIN pg_class c ON c.oid = conrelid JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE $2 IS NOT NULL AND contype = 'f' AND conparentid = 0 AND confdeltype IN ('a', 'r')
) others(cause, fix)
