//! `cmd.*`: commands on the master, as the master's user.

use super::Function;
use super::arguments::{Parameters, seconds, text};
use crate::model::argument::{listed, words};
use crate::model::text::{is_space, shorten};
use crate::model::wrong_type;
use crate::model::{Arena, CallError, Value};
use crate::render::jinja::{Args, TemplateHost};
use crate::sls::program::{Program, exit_code, shell_by_default, split_words, through_shell, which};
use crate::sls::scope::Scope;

pub const FUNCTIONS: &[(&str, Function)] = &[
    ("cmd.run", |scope, args| Ok(run(scope, args, Variant::Run)?.stdout)),
    ("cmd.shell", |scope, args| Ok(run(scope, args, Variant::Shell)?.stdout)),
    ("cmd.run_stdout", |scope, args| Ok(run(scope, args, Variant::Apart)?.stdout)),
    ("cmd.run_stderr", |scope, args| Ok(run(scope, args, Variant::Apart)?.stderr)),
    ("cmd.retcode", |scope, args| Ok(run(scope, args, Variant::Retcode)?.retcode.into())),
    ("cmd.run_all", |scope, args| {
        let Ran { pid, retcode, stdout, stderr } = run(scope, args, Variant::Apart)?;
        let all = [("pid", pid.into()), ("retcode", retcode.into()), ("stdout", stdout), ("stderr", stderr)];
        Ok(scope.arena.dict(all).into())
    }),
    ("cmd.which", |scope, args| {
        let [name] = args.exactly("cmd.which", ["cmd"])?;
        Ok(which(text("cmd", name)?).map(|path| scope.arena.str(path)).into())
    }),
    ("cmd.which_bin", |scope, args| {
        let [names] = args.exactly("cmd.which_bin", ["cmds"])?;
        let mut names = names.as_items().ok_or_else(|| wrong_type("cmds", "a list", names))?.into_iter();
        Ok(names.find_map(|name| which(&name.to_string())).map(|path| scope.arena.str(path)).into())
    }),
    ("cmd.has_exec", |_, args| {
        let [name] = args.exactly("cmd.has_exec", ["cmd"])?;
        Ok(which(text("cmd", name)?).is_some().into())
    }),
];

#[derive(Clone, Copy, PartialEq)]
enum Variant {
    Run,
    Shell,
    Retcode,
    /// The two streams are kept apart.
    Apart,
}

struct Ran<'a> {
    pid: i64,
    retcode: i64,
    stdout: Value<'a>,
    stderr: Value<'a>,
}

fn run<'a>(scope: &Scope<'_, 'a>, args: Args<'a>, variant: Variant) -> Result<Ran<'a>, CallError> {
    let mut given = Parameters::new(args, &["cmd", "cwd", "stdin", "runas", "group", "shell"])?;
    let raw_newlines = given.flag("stdin_raw_newlines", false);
    let stdin = given.take("stdin").map(|input| input.to_string());
    let stdin = stdin.map(|input| if raw_newlines { input } else { input.replace("\\n", "\n") });
    let program = Program {
        words: command_line(&mut given, variant == Variant::Shell || shell_by_default(scope.run.config))?,
        cwd: given.text("cwd")?.filter(|cwd| !cwd.is_empty()),
        stdin: stdin.as_deref().map(str::as_bytes),
        env: environment(&mut given)?,
        clean_env: given.flag("clean_env", false),
        keep_locale: !given.flag("reset_system_locale", true),
        merge_stderr: given.flag("redirect_stderr", variant != Variant::Apart),
        timeout: seconds("timeout", given.take("timeout"))?,
    };
    let [codes, in_stdout, in_stderr] = ["success_retcodes", "success_stdout", "success_stderr"]
        .map(|name| words(given.take(name)).unwrap_or_default());
    let codes: Result<Vec<i64>, _> = codes.iter().map(|code| code.parse()).collect();
    let codes = codes.map_err(|_| "'success_retcodes' must be a list of integers")?;
    let is_quiet = given.text("output_loglevel")?.is_some_and(|level| level.eq_ignore_ascii_case("quiet"));
    let is_expected = given.flag("ignore_retcode", false) || is_quiet;
    let raises = matches!(variant, Variant::Run | Variant::Shell) && given.flag("raise_err", false);
    let strips = given.flag("rstrip", true);
    let hides = given.flag("hide_output", false);
    given.refuse_rest()?;

    let finished = program.run(scope.run)?;
    let [stdout, stderr] = [&finished.stdout, &finished.stderr].map(|bytes| decoded(scope.arena, bytes, strips));
    let has_any = |output: &str, signs: &[String]| signs.iter().any(|sign| output.contains(sign));
    let code = exit_code(&finished);
    let has_succeeded = codes.contains(&code) || has_any(stdout, &in_stdout) || has_any(stderr, &in_stderr);
    let retcode = if has_succeeded { 0 } else { code };
    if retcode != 0 && !is_expected {
        let problem = format!("'{}' ended with {}", shorten(&program.words[0]), finished.status);
        if raises {
            return Err(problem.into());
        }
        // These give only the output, so the template cannot tell.
        if variant != Variant::Retcode {
            scope.warn(&problem);
        }
    }
    let [stdout, stderr] = [stdout, stderr].map(|output| if hides { "" } else { output }.into());
    Ok(Ran { pid: finished.pid.into(), retcode, stdout, stderr })
}

fn command_line(given: &mut Parameters<'_>, shell_by_default: bool) -> Result<Vec<String>, String> {
    let command = given.required("cmd")?;
    let shell = given.text("shell")?;
    match (command, given.flag("python_shell", shell_by_default)) {
        (Value::List(words), false) => Ok(words.iter().map(|word| word.to_string()).collect()),
        (line, false) => split_words(text("cmd", line)?),
        (line, true) => Ok(through_shell(shell, text("cmd", line)?)),
    }
}

fn environment(given: &mut Parameters<'_>) -> Result<Vec<(String, String)>, String> {
    let mut variables = Vec::new();
    for part in given.take("env").into_iter().flat_map(listed) {
        let part = part.as_dict().ok_or_else(|| wrong_type("env", "a dict or a list of them", part))?;
        let as_text = |value: Value<'_>| if value.is_none() { String::new() } else { value.to_string() };
        variables.extend(part.iter().map(|(name, value)| (name.to_string(), as_text(value))));
    }
    if let Some(first) = given.text("prepend_path")?.filter(|first| !first.is_empty()) {
        let own = variables.iter().rfind(|(name, _)| name == "PATH").map(|(_, path)| path.clone());
        let rest = own.or_else(|| std::env::var("PATH").ok()).ok_or("there is no PATH to prepend to")?;
        variables.push(("PATH".into(), format!("{first}:{rest}")));
    }
    Ok(variables)
}

fn decoded<'a>(arena: &'a Arena, bytes: &[u8], strips: bool) -> &'a str {
    let text = arena.text(&String::from_utf8_lossy(bytes));
    if strips { text.trim_end_matches(is_space) } else { text }
}
