//! Keeps the table of docs/architecture.md true.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

fn text_of(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| text_of(&entry.unwrap().path())).collect(),
        Err(_) => fs::read_to_string(path).unwrap(),
    }
}

#[test]
fn a_module_imports_only_from_the_floors_below_it() {
    let mut floors = BTreeMap::new();
    for line in include_str!("../../docs/architecture.md").lines() {
        if let ["", floor, modules, ..] = line.split('|').collect::<Vec<_>>()[..]
            && let Ok(floor) = floor.trim().parse::<u32>()
        {
            floors.extend(modules.split('`').skip(1).step_by(2).map(|name| (name, floor)));
        }
    }
    let mut found = Vec::new();
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap().to_owned();
        if module == "lib" || module == "main" {
            continue;
        }
        for rest in text_of(&path).split("crate::").skip(1) {
            let other = rest.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
            assert!(
                other == module || floors[other] < floors[&*module],
                "{module} imports {other}"
            );
        }
        found.push(module);
    }
    found.sort();
    assert_eq!(found, floors.into_keys().collect::<Vec<_>>());
}
