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

/// The code blocks under this heading of docs/setup.md, in their order.
pub fn from_setup_page(heading: &str) -> Vec<String> {
    let page = include_str!("../../../docs/setup.md");
    let (_, rest) = page.split_once(&format!("\n## {heading}\n")).expect("the heading");
    let blocks = rest.split("\n## ").next().unwrap().split("```").skip(1).step_by(2);
    blocks.map(|block| block.split_once('\n').unwrap().1.trim().into()).collect()
}
