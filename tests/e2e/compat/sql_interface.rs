//! The functions, tables and columns of the `walpost` schema that the release's docs name.

use harness::Database;

use super::release;

pub const FIXTURE: &str = "sql-interface.txt";

/// Users call these, so the names of their arguments and of their result columns must stay.
const USER_FUNCTIONS: &str =
    "{decide, maintain, next_version, note_gap, parked_figures, partition_figures}";
/// Only walpost calls these, and it passes the arguments by position.
const LEADER_FUNCTIONS: &str = "{note_progress, read_parked, take_parking, write_parking}";
/// The docs show queries on these, so their columns must stay.
const QUERIED_TABLES: &str = "{actions, aggregate_versions, outcomes, retention, schema_version}";
const OTHER_TABLES: &str = "{parked, parking, partitions, pipelines, progress}";

pub fn describe(db: &Database) -> Vec<String> {
    db.column(&format!(
        "WITH functions AS (SELECT * FROM pg_proc WHERE pronamespace = 'walpost'::regnamespace),
              tables AS (SELECT * FROM pg_class WHERE relnamespace = 'walpost'::regnamespace
                         AND relname = ANY ('{QUERIED_TABLES}'::name[] || '{OTHER_TABLES}'))
         SELECT format('function %s(%s) returns %s', proname, pg_get_function_arguments(oid), pg_get_function_result(oid))
         FROM functions WHERE proname = ANY ('{USER_FUNCTIONS}')
         UNION SELECT format('function %s(%s)', proname, oidvectortypes(proargtypes))
         FROM functions WHERE proname = ANY ('{LEADER_FUNCTIONS}')
         UNION SELECT format('every role may call %s', proname) FROM functions
         WHERE proname = ANY ('{USER_FUNCTIONS}'::name[] || '{LEADER_FUNCTIONS}') AND has_function_privilege('public', oid, 'EXECUTE')
         UNION SELECT format('table %s', relname) FROM tables
         UNION SELECT format('every role may read %s', relname) FROM tables WHERE has_table_privilege('public', oid, 'SELECT')
         UNION SELECT format('column %s.%s %s', relname, attname, atttypid::regtype)
         FROM tables JOIN pg_attribute ON attrelid = oid AND attnum > 0
         WHERE relname = ANY ('{QUERIED_TABLES}') OR (relname, attname) = ('parked', 'payload')
         ORDER BY 1"
    ))
}

#[track_caller]
pub fn assert_has_that_of_the_release(db: &Database) {
    release::assert_has_every_line_of(FIXTURE, &describe(db));
}
