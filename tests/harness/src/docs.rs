//! What the docs tell users to type.

/// The SQL block or the quoted condition of docs/migrating.md that has this text.
pub fn from_migration_guide(text: &str) -> String {
    let page = include_str!("../../../docs/migrating.md");
    let blocks = page.split("```sql\n").skip(1).filter_map(|rest| rest.split("```").next());
    let conditions =
        page.split("--backfill \"").skip(1).filter_map(|rest| rest.split("\"\n").next());
    let found: Vec<_> = blocks.chain(conditions).filter(|sql| sql.contains(text)).collect();
    assert_eq!(found.len(), 1, "passages that have {text:?}");
    found[0].replace("\\\"", "\"")
}
