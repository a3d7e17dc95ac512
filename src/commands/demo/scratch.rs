//! A throwaway Postgres from the installed binaries. The tests start theirs with it too.

use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{env, fs};

use nix::unistd::{Uid, User, chown};

use crate::model::error::{Error, Result};

/// Stops the server and removes its directory once standard input closes. That happens however this
/// process ends, even by SIGKILL.
const CLEANUP_SCRIPT: &str = r#"read -r _; "$1" stop -D "$2/data" -m immediate; rm -rf "$2""#;

pub struct ScratchPostgres {
    pub bin: PathBuf,
    /// Private to the server's account. It holds `data/`, `log` and the socket.
    pub dir: PathBuf,
    /// The account that the server runs as if this process is root, which Postgres refuses to run
    /// as.
    account: Option<User>,
    cleanup: Option<Child>,
}

impl ScratchPostgres {
    /// Makes the cluster, with `settings` as its last lines of configuration. It listens only on
    /// a socket in [`Self::dir`], and trusts whoever reaches that.
    pub fn create(bin: Option<PathBuf>, settings: &str) -> Result<Self> {
        let postgres = Self::empty(bin)?;
        let arguments = [
            "-D",
            "data",
            "-U",
            "postgres",
            "-A",
            "trust",
            "-E",
            "UTF8",
            "--locale=C",
            "--no-sync",
        ];
        postgres
            .run("initdb", &arguments)
            .and_then(|()| postgres.configure(settings))
            .map_err(failed)?;
        Ok(postgres)
    }

    /// Like [`Self::create`], but much faster: it copies this cluster, which must not be running. The copy
    /// has the same system id.
    pub fn copy(&self, settings: &str) -> Result<Self> {
        let copy = Self::empty(Some(self.bin.clone()))?;
        let mut command = copy.command(Path::new("cp"));
        let copied = run_to_end(command.arg("-pR").arg(self.dir.join("data")).arg("data"), "cp");
        copied.and_then(|()| copy.configure(settings)).map_err(failed)?;
        Ok(copy)
    }

    fn empty(bin: Option<PathBuf>) -> Result<Self> {
        let bin =
            bin.or_else(installed).filter(|bin| bin.join("initdb").exists()).ok_or_else(|| {
                Error::fatal("Postgres's server programs (initdb, pg_ctl) were not found")
                    .next("apt-get install postgresql, or name their directory with --pg-bin")
            })?;
        let account = Uid::effective().is_root().then(|| {
            let found =
                ["postgres", "nobody"].into_iter().find_map(|name| User::from_name(name).ok()?);
            found.ok_or_else(|| {
                Error::fatal("Postgres cannot run as root").next("use another account")
            })
        });
        let account = account.transpose()?;
        let dir = tempfile::Builder::new().prefix("walpost-").tempdir().map_err(failed)?.keep();
        let bin = std::path::absolute(bin).map_err(failed)?;
        let mut postgres = Self { bin, dir, account, cleanup: None };
        postgres.prepare().map_err(failed)?;
        Ok(postgres)
    }

    fn prepare(&mut self) -> io::Result<()> {
        fs::set_permissions(&self.dir, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
        self.give(&self.dir)?;
        let mut cleanup = self.command(Path::new("sh"));
        cleanup.args(["-c", CLEANUP_SCRIPT, "cleanup"]).arg(self.bin.join("pg_ctl")).arg(&self.dir);
        cleanup.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        self.cleanup = Some(cleanup.spawn()?);
        Ok(())
    }

    fn configure(&self, settings: &str) -> io::Result<()> {
        let socket = self.dir.display().to_string().replace('\'', "''");
        let ours = format!(
            "listen_addresses = ''\nunix_socket_directories = '{socket}'\nport = 5432\nwal_level = logical"
        );
        let path = self.dir.join("data/postgresql.conf");
        fs::write(&path, format!("{}{ours}\n{settings}\n", fs::read_to_string(&path)?))
    }

    /// Makes the server's account the owner of a file.
    pub fn give(&self, path: &Path) -> io::Result<()> {
        Ok(self.account.iter().try_for_each(|user| chown(path, Some(user.uid), Some(user.gid)))?)
    }

    pub fn start(&self) -> Result<()> {
        self.run("pg_ctl", &["start", "-D", "data", "-l", "log"]).map_err(|error| {
            let log = fs::read_to_string(self.dir.join("log")).unwrap_or_default();
            log.lines().rev().take(3).fold(failed(error), Error::note)
        })
    }

    /// Runs one of Postgres's programs in [`Self::dir`].
    pub fn run(&self, program: &str, arguments: &[&str]) -> io::Result<()> {
        run_to_end(self.command(&self.bin.join(program)).args(arguments), program)
    }

    /// The program runs in a process group of its own, so that Ctrl-C does not reach it, and
    /// without the user's `PG*` variables.
    fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.dir).process_group(0).env_clear().env("PATH", "/usr/bin:/bin");
        if let Some(user) = &self.account {
            command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
        }
        command
    }
}

impl Drop for ScratchPostgres {
    fn drop(&mut self) {
        // `wait` first closes the script's standard input. The script may lack the right to remove
        // the directory, so that is tried again here.
        let _ = self.cleanup.as_mut().map(Child::wait);
        let _ = fs::remove_dir_all(&self.dir);
    }
}

/// Runs the command. If it fails, the error has what it printed.
fn run_to_end(command: &mut Command, program: &str) -> io::Result<()> {
    let output = command.output()?;
    // pg_upgrade, for one, explains a failure on its standard output.
    let printed = [output.stdout, output.stderr].concat();
    let printed = String::from_utf8_lossy(&printed);
    match output.status.success() {
        true => Ok(()),
        false => Err(io::Error::other(format!("{program}: {}", printed.trim()))),
    }
}

fn failed(error: io::Error) -> Error {
    Error::transient(format!("cannot start a throwaway Postgres: {error}"))
}

/// Finds Postgres's programs: in the newest of Debian's or Red Hat's directories, or else on the
/// PATH.
fn installed() -> Option<PathBuf> {
    let versioned = (14..100).rev().flat_map(|major| {
        [format!("/usr/lib/postgresql/{major}/bin"), format!("/usr/pgsql-{major}/bin")]
            .map(PathBuf::from)
    });
    let path = env::var_os("PATH").unwrap_or_default();
    versioned.chain(env::split_paths(&path)).find(|dir| dir.join("initdb").exists())
}
