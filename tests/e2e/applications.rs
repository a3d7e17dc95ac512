//! Holds docs/applications.md to the files in examples/, and those to the binary. `./dev peers examples`
//! runs the examples.

use harness::*;

fn indent(code: &str, by: &str) -> String {
    code.lines().map(|line| format!("{}{line}\n", if line.is_empty() { "" } else { by })).collect()
}

#[test]
fn the_examples_have_the_table_that_init_prints() {
    let printed = Walpost::new(&["init", "--print-sql=table"]).finish();
    let sql = &printed.succeeds().stdout;
    assert_eq!(&read_from_repository("examples/outbox.sql"), sql);
    let migration = read_from_repository("examples/django/shop/migrations/0002_outbox.py");
    assert_eq!(migration.split(r#"""""#).nth(1), Some(&*format!("\n{sql}")));
}

/// A block of code comes from the last file that the page has linked to before it.
#[test]
fn the_code_on_the_page_is_the_code_of_the_examples() {
    let page = read_from_repository("docs/applications.md");
    let parts: Vec<_> = page.split("```").collect();
    let mut compared = 0;
    for pair in parts.chunks_exact(2) {
        let (language, code) = pair[1].split_once('\n').unwrap();
        let link = pair[0].rsplit_once("](../").and_then(|(_, rest)| rest.split_once(')'));
        if language == "sh" {
            continue;
        }
        let (path, _) = link.unwrap_or_else(|| panic!("no link precedes:\n{code}"));
        let file = read_from_repository(path);
        let mut indents = (0..=12).map(|width| " ".repeat(width)).chain(["\t".into()]);
        let is_there = indents.any(|by| file.contains(&indent(code, &by)));
        assert!(is_there, "{path} lacks:\n{code}");
        compared += 1;
    }
    assert_ne!(compared, 0);
}
