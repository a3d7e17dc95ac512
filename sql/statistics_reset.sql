-- A text that changes whenever the statistics of a table may have begun again: on request, after a crash, or
-- because this is a copy of the database. The archiver's statistics are lost in a crash with all the others.
SELECT concat_ws(' ', oid, extract(epoch FROM pg_stat_get_db_stat_reset_time(oid)), extract(epoch FROM stats_reset))
FROM pg_database, pg_stat_archiver WHERE datname = current_database()
