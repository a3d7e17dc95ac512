//! Holds the source to the layout that docs/architecture.md describes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use harness::in_repository;

type Module = Vec<String>;

/// Each source file's text, by the path of its module.
fn source_files() -> BTreeMap<Module, String> {
    fn walk(path: &Path, module: Module, files: &mut BTreeMap<Module, String>) {
        for entry in fs::read_dir(path).unwrap() {
            let path = entry.unwrap().path();
            let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
            let inner = [&module[..], &[name.clone()][usize::from(name == "mod")..]].concat();
            if path.is_dir() {
                walk(&path, inner, files);
            } else if path.extension().unwrap() == "rs" && name != "lib" && name != "main" {
                files.insert(inner, fs::read_to_string(path).unwrap());
            }
        }
    }
    let mut files = BTreeMap::new();
    walk(&in_repository("src"), Vec::new(), &mut files);
    files
}

/// The full path of everything in the crate that the text names, outside its own tests.
fn named_paths(module: &Module, text: &str, files: &BTreeMap<Module, String>) -> Vec<Module> {
    let text = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let code: String = text.lines().filter(|line| !line.trim().starts_with("//")).collect();
    let code = code.replace(", ", ",");
    let is_in_a_name = |c: char| c.is_alphanumeric() || c == '_';
    let mut paths = Vec::new();
    let mut rest = &code[..];
    while !rest.is_empty() {
        let end = rest.find(|c| !is_in_a_name(c) && c != ':').unwrap_or(rest.len());
        let (path, after) = rest.split_at(end);
        rest = after.get(after.chars().next().map_or(0, char::len_utf8)..).unwrap();
        let Some((first, _)) = path.split_once("::") else { continue };
        let is_child = files.contains_key(&[&module[..], &[first.into()]].concat());
        if !is_child && !["crate", "super", "self"].contains(&first) {
            continue;
        }
        let names = after.strip_prefix('{').map_or("", |list| list.split('}').next().unwrap());
        for name in names.split(',') {
            let mut full = module.clone();
            for part in format!("{path}{}", name.trim()).split("::") {
                match part {
                    "crate" => full.clear(),
                    "super" => drop(full.pop()),
                    "self" | "" => {}
                    part => full.push(part.into()),
                }
            }
            paths.push(full);
        }
    }
    paths
}

/// The files that each file takes something from. A name that a folder re-exports counts as taken
/// from that folder's `mod.rs`.
fn imports() -> BTreeMap<Module, BTreeSet<Module>> {
    let files = source_files();
    let file_of = |mut path: Module| {
        while !path.is_empty() && !files.contains_key(&path) {
            path.pop();
        }
        path
    };
    let imports_of = |(module, text): (&Module, &String)| {
        let others = named_paths(module, text, &files).into_iter().map(file_of);
        (module.clone(), others.filter(|other| other != module && !other.is_empty()).collect())
    };
    files.iter().map(imports_of).collect()
}

#[test]
fn a_folder_imports_only_from_the_layers_below_it() {
    let mut layers = BTreeMap::new();
    for line in include_str!("../../docs/architecture.md").lines() {
        if let ["", layer, folder, ..] = line.split('|').collect::<Vec<_>>()[..]
            && let Ok(layer) = layer.trim().parse::<u32>()
        {
            layers.insert(folder.trim().trim_matches(['`', '/']), layer);
        }
    }
    let imports = imports();
    for (file, others) in &imports {
        for other in others.iter().filter(|other| other[0] != file[0]) {
            assert!(layers[&*other[0]] < layers[&*file[0]], "{file:?} imports {other:?}");
        }
    }
    let folders: BTreeSet<_> = imports.keys().map(|file| &*file[0]).collect();
    assert_eq!(folders, layers.into_keys().collect());
}

#[test]
fn no_files_import_each_other() {
    let imports = imports();
    for (file, others) in &imports {
        let (mut seen, mut ahead) = (BTreeSet::new(), Vec::from_iter(others));
        while let Some(other) = ahead.pop() {
            let next = &imports[other];
            assert!(!next.contains(file), "{file:?} leads to {other:?}, which imports it");
            if seen.insert(other) {
                ahead.extend(next);
            }
        }
    }
}

#[test]
fn the_files_and_functions_that_the_page_names_exist() {
    let src = in_repository("src");
    let mut functions = 0;
    for line in include_str!("../../docs/architecture.md").lines() {
        let names: Vec<_> = line.split('`').skip(1).step_by(2).collect();
        for file in names.iter().filter(|name| name.contains('/') && name.ends_with(".rs")) {
            assert!(src.join(file).exists(), "there is no {file}");
        }
        if let (["", step, ..], [file, function, ..]) =
            (&line.split('|').collect::<Vec<_>>()[..], &names[..])
            && step.trim().starts_with(char::is_uppercase)
            && step.trim().len() == 1
        {
            let definition = format!("fn {}(", function.rsplit("::").next().unwrap());
            let text = fs::read_to_string(src.join(file)).unwrap();
            assert!(text.contains(&definition), "{file} has no {function}");
            functions += 1;
        }
    }
    assert!(functions > 10, "the table of an event's way was not found");
}
