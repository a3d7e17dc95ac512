-- Who owns what is new, and who may call the functions. parts.sql lists those that every role may call.
-- A table or function that existed keeps its privileges, which a user may have changed, unless a restore
-- has lost them all.
FOR command IN
    WITH functions AS (
        SELECT oid::regprocedure AS signature, proname = ANY (before.public_names) AS is_public, oid <> ALL (old_functions) AS is_new
        FROM pg_proc WHERE pronamespace = to_regnamespace('walpost')
          AND (oid <> ALL (old_functions) OR before.has_lost_grants AND proname = ANY (before.function_names))
    )
    -- The functions call each other as their owner. So they must all have one owner, even if a superuser runs this.
    SELECT format('ALTER %s OWNER TO %s', object, before.owner_name)
    FROM (SELECT 'TABLE walpost.' || unnest(new_tables) UNION ALL SELECT 'ROUTINE ' || signature FROM functions WHERE is_new) new (object)
    WHERE before.is_present AND before.owner_name <> quote_ident(current_user)
    UNION ALL
    SELECT format(CASE WHEN is_public THEN 'GRANT EXECUTE ON ROUTINE %s TO PUBLIC' ELSE 'REVOKE ALL ON ROUTINE %s FROM PUBLIC' END, signature)
    FROM functions
    UNION ALL
    SELECT format('GRANT SELECT ON walpost.%I TO PUBLIC', name) FROM unnest(before.public_names) name
    WHERE before.has_lost_grants AND name <> ALL (before.function_names)
    UNION ALL
    SELECT 'GRANT USAGE ON SCHEMA walpost TO PUBLIC' WHERE before.has_lost_grants
LOOP
    EXECUTE command;
END LOOP;
