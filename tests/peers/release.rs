//! Installs each file of `./dev release` in a clean Debian, and streams an outbox from there. It needs root.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use harness::*;
use serde_json::{Value, json};
use tempfile::TempDir;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const CHROOT: &str = "/usr/sbin/chroot";
const PATH: &str = "/usr/local/bin:/usr/bin:/usr/sbin";
const NOBODY: &str = "65534:65534";

fn built(suffix: &str) -> PathBuf {
    let mut files =
        fs::read_dir(installed("WALPOST_TEST_DIST")).unwrap().map(|it| it.unwrap().path());
    files.find(|path| path.to_str().unwrap().ends_with(suffix)).unwrap()
}

/// A copy of the root that debootstrap has made, with this file at `/tmp/FILE`.
fn clean_root(file: &Path, name: &str) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    succeeds(
        Command::new("cp").arg("-aT").arg(installed("WALPOST_TEST_DEBIAN_ROOT")).arg(root.path()),
    );
    fs::copy(file, root.path().join("tmp").join(name)).unwrap();
    root
}

fn shell(root: &Path, script: &str) -> String {
    let mut chroot = Command::new(CHROOT);
    chroot
        .env_clear()
        .env("PATH", format!("{PATH}:/sbin"))
        .env("DEBIAN_FRONTEND", "noninteractive");
    succeeds(chroot.arg(root).args(["sh", "-ec", script]))
}

/// `run` is the command line that starts the stream.
fn assert_streams(root: &Path, user: &str, path: &str, run: &[&str]) {
    let outbox = Outbox::bare();
    let inside = |arguments: &[&str]| {
        Walpost::at(CHROOT, &["--userspec", user, root.to_str().unwrap()])
            .args(arguments)
            .env("PATH", path)
            .env("WALPOST_DATABASE_URL", &outbox.db.url)
            .env("WALPOST_BROKERS", &outbox.kafka.brokers())
    };
    assert_eq!(inside(&[run[0], "--version"]).finish().stdout.trim(), format!("walpost {VERSION}"));
    inside(&[run[0], "init"]).finish().succeeds();
    let running = inside(run).spawn();
    outbox.sql(
        "INSERT INTO outbox (topic, key, payload) VALUES ($topic, 'order-1', '{\"total\": 42}')",
    );
    assert_eq!(outbox.reader().wait_for(1)[0].text(), r#"{"total": 42}"#);
    running.terminate().succeeds();
    inside(&[run[0], "verify"]).finish().succeeds();
}

/// The unit must start the binary that was installed with it.
fn assert_installed(root: &Path, unit: &str, prefix: &str) {
    let unit = shell(root, &format!("cat {unit}"));
    let start = unit.lines().find_map(|line| line.strip_prefix("ExecStart=")).unwrap();
    assert_streams(root, NOBODY, PATH, &start.split(' ').take(2).collect::<Vec<_>>());
    let completed = format!(
        "bash -c '. {prefix}/share/bash-completion/completions/walpost; complete -p walpost'"
    );
    assert!(shell(root, &completed).contains("_walpost"));
    shell(
        root,
        &format!(
            "ls {prefix}/share/zsh/*/_walpost {prefix}/share/fish/vendor_completions.d/walpost.fish"
        ),
    );
    assert!(
        shell(root, &format!("cat {prefix}/share/doc/walpost/copyright")).contains("librdkafka")
    );
    for (page, flag) in [("walpost-run", "--max-buffer"), ("walpost-parked-retry", "--event-id")] {
        let file = root.join(format!("{}/share/man/man1/{page}.1.gz", &prefix[1..]));
        assert!(
            succeeds(Command::new("man").env("MANWIDTH", "200").arg("-l").arg(file)).contains(flag)
        );
    }
}

#[test]
#[ignore = "./dev release runs it"]
fn the_tarball_unpacks_into_usr_local() {
    let root = clean_root(&built(".tar.gz"), "walpost.tar.gz");
    shell(
        root.path(),
        "apt-get update -qq; apt-get install -y -qq --no-install-recommends libssl3 ca-certificates
         tar -xzf /tmp/walpost.tar.gz -C /usr/local --strip-components 1 --no-overwrite-dir",
    );
    assert_installed(root.path(), "/usr/local/lib/systemd/system/walpost.service", "/usr/local");
}

#[test]
#[ignore = "./dev release runs it"]
fn the_deb_brings_its_dependencies_and_leaves_the_settings_when_it_is_removed() {
    let root = clean_root(&built(".deb"), "walpost.deb");
    shell(
        root.path(),
        "apt-get update -qq; apt-get install -y -qq --no-install-recommends /tmp/walpost.deb",
    );
    assert_installed(root.path(), "/lib/systemd/system/walpost.service", "/usr");
    assert_eq!(shell(root.path(), "stat -c %a /etc/walpost").trim(), "700");
    let left = shell(
        root.path(),
        "touch /etc/walpost/database-url; dpkg --purge walpost >/dev/null 2>&1; find /etc /usr -path '*walpost*'",
    );
    assert_eq!(left.trim(), "/etc/walpost\n/etc/walpost/database-url");
}

#[test]
#[ignore = "./dev release runs it"]
fn the_image_runs_as_its_own_user_and_has_the_dockerfiles_layout() {
    let scratch = tempfile::tempdir().unwrap();
    let (archive, root) = (built(".oci.tar"), scratch.path().join("rootfs"));
    succeeds(Command::new("tar").arg("-xf").arg(&archive).arg("-C").arg(scratch.path()));
    let image = format!("{}:{VERSION}", scratch.path().display());
    succeeds(Command::new("umoci").args(["raw", "unpack", "--image", &image]).arg(&root));
    let inspected = succeeds(Command::new("skopeo").args([
        "inspect",
        "--config",
        &format!("oci-archive:{}", archive.display()),
    ]));
    let config = serde_json::from_str::<Value>(&inspected).unwrap()["config"].take();

    let dockerfile = read_from_repository("Dockerfile");
    let setting = |name| dockerfile.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    assert_eq!((&config["User"], setting("USER ")), (&json!(NOBODY), NOBODY));
    assert_eq!(
        [&config["Entrypoint"], &config["Cmd"]].map(Value::to_string),
        ["ENTRYPOINT ", "CMD "].map(setting)
    );
    let copied = dockerfile.lines().filter(|line| line.starts_with("COPY --from"));
    copied.for_each(|line| {
        _ = shell(&root, &format!("test -s {}", line.rsplit(' ').next().unwrap()))
    });
    assert!(shell(&root, "cat /etc/ssl/certs/ca-certificates.crt").contains("BEGIN CERTIFICATE"));

    let first = |name: &str| config[name][0].as_str().unwrap();
    let path = first("Env").strip_prefix("PATH=").unwrap();
    assert_streams(&root, NOBODY, path, &[first("Entrypoint"), first("Cmd")]);
}
