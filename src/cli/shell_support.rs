//! `master completions` and `master manual`, which describe the command line to shells and to `man`.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::CommandFactory;
use clap_complete::Shell;

use super::{Arguments, fail, print};

/// What the first page says beyond the command line.
const OVERVIEW: &str = include_str!("overview.roff");

/// The subcommands for shells and `man`.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the completion script for a shell
    Completions { shell: Shell },
    /// Write the manual pages into a directory
    Manual { directory: PathBuf },
}

pub fn run(command: &Command) -> ExitCode {
    let outcome = match command {
        Command::Completions { shell } => print(&completions(*shell)),
        Command::Manual { directory } => std::fs::create_dir_all(directory)
            .and_then(|()| write_pages(named(Arguments::command(), "master"), directory))
            .map_err(|error| format!("cannot write the manual pages into {}: {error}", directory.display())),
    };
    outcome.map_or_else(|problem| fail(problem, 1), |()| ExitCode::SUCCESS)
}

fn completions(shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "master", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

/// A page is called after its command's display name, and some commands share theirs for the sake of `--version`.
fn named(command: clap::Command, name: &str) -> clap::Command {
    command.display_name(name.to_owned()).disable_help_subcommand(true).mut_subcommands(|inner| {
        let name = format!("{name}-{}", inner.get_name());
        named(inner, &name)
    })
}

fn write_pages(mut command: clap::Command, directory: &Path) -> io::Result<()> {
    command.build();
    let page = clap_mangen::Man::new(command.clone()).source(concat!("saltern ", env!("CARGO_PKG_VERSION")));
    // An empty date would shift the fields after it.
    let page = page.date(" ").manual("saltern manual");
    let mut text = Vec::new();
    page.render(&mut text)?;
    text.extend(if command.get_name() == "master" { OVERVIEW } else { ".SH \"SEE ALSO\"\n.BR master (1)\n" }.bytes());
    std::fs::write(directory.join(page.get_filename()), text)?;
    command.get_subcommands().try_for_each(|inner| write_pages(inner.clone(), directory))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_command_has_a_page_that_its_parent_refers_to() {
        let directory = tempfile::tempdir().unwrap();
        write_pages(named(Arguments::command(), "master"), directory.path()).unwrap();
        let page = |name: &str| std::fs::read_to_string(directory.path().join(format!("{name}.1"))).unwrap();
        assert!(page("master").contains(r"master\-key(1)") && page("master").contains(".SH FILES"));
        assert!(page("master-key").contains(r"\-\-gen\-keys"));
        assert!(page("master-pillar").contains(r"master\-pillar\-render(1)"));
        assert!(page("master-pillar-render").contains(r"\fBmaster pillar render\fR"));
    }
}
