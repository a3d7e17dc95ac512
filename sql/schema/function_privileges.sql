-- Who may call the functions. Every role may call those listed here, so that `walpost run` needs
-- no grant. Each of them checks its caller before it changes anything or shows an event.
-- Every other function is for the schema's owner, and for roles that the owner grants it to.
--
-- A function that existed before this upgrade keeps its privileges, which a user may have changed.
DECLARE
    public_functions name[] := ARRAY[
        'note_progress', 'note_gap', 'note_server', 'note_settings',
        'take_parking', 'read_parked', 'write_parking',
        'maintain', 'maintain_as_owner', 'maintain_until_done',
        'parked_figures', 'partition_figures'];
    new_function record;
BEGIN
    FOR new_function IN
        SELECT oid::regprocedure AS signature, proname = ANY (public_functions) AS is_public
        FROM pg_proc WHERE pronamespace = to_regnamespace('walpost') AND oid <> ALL (old_functions)
    LOOP
        IF new_function.is_public THEN
            EXECUTE format('GRANT EXECUTE ON ROUTINE %s TO PUBLIC', new_function.signature);
        ELSE
            EXECUTE format('REVOKE ALL ON ROUTINE %s FROM PUBLIC', new_function.signature);
        END IF;
    END LOOP;
END;
