-- Which callers the SECURITY DEFINER functions trust. Inside such a function, current_user is the
-- schema's owner and session_user is the caller.

-- Whether the caller is the schema's owner or may replicate. A role that may replicate can already
-- read every event and drop the slot, so trusting it gives nothing away.
CREATE OR REPLACE FUNCTION walpost.is_trusted()
RETURNS boolean
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $function$
    SELECT (rolreplication
            OR pg_has_role(oid, current_user, 'MEMBER')
            OR pg_has_role(oid, to_regrole('rds_replication'), 'USAGE')) IS TRUE
    FROM pg_roles WHERE rolname = session_user
$function$;

-- Raises an error unless the caller is trusted.
CREATE OR REPLACE FUNCTION walpost.require_trust()
RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
BEGIN
    IF walpost.is_trusted() IS NOT TRUE THEN
        RAISE insufficient_privilege
        USING MESSAGE = format('this takes role %I, or one with REPLICATION', current_user);
    END IF;
END
$function$;
