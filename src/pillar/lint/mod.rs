//! Finds the faults of a tree that show without a minion. It starts at the top files, follows every name that they may
//! lead to, and then examines the files that are left.

mod file;
mod sketches;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::Path;

use self::file::{Examined, Link, Role};
use super::includes::MISSING_IN_SECRET;
use super::sources::Sources;
use crate::config::roots::ANY_ENV;
use crate::config::sources::Source;
use crate::model::text::{shorten, suggestion};
use crate::model::{Arena, MinionId, RelPath, glob};
use crate::render::{Failure, MASK};
use crate::sls::compilation::Compilation;
use crate::sls::environment::{Environment, Root, paths_of};
use crate::sls::fault::{Kind, SlsError};
use crate::sls::run::Run;
use crate::sls::{Evaluator, RenderOptions, Request};
use crate::store::pillar_errors::{Place, Report};

const TEMPLATE_ENDINGS: [&str; 2] = [".jinja", ".j2"];

/// What the files show by themselves.
#[derive(Default)]
pub struct Survey {
    /// Faults that any minion would meet which a top file leads there.
    pub errors: Vec<Report>,
    pub warnings: Vec<Report>,
    /// SLS files and templates that nothing seems to lead to.
    pub unused: Vec<Place>,
    pub files: usize,
}

/// Whether a top file leads to a file.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Reach {
    No,
    /// Only through a name that is wholly computed, or that is for another environment.
    Perhaps,
    Yes,
}

/// The files that one top file can name.
struct Tree {
    environment: Environment,
    is_git: bool,
    /// Each path, with the position of the root that supplies it.
    files: BTreeMap<String, usize>,
    /// The path of each SLS, by its dotted name.
    sls: BTreeMap<String, String>,
    /// Whether every root could be listed.
    is_whole: bool,
}

/// A file of a tree, and what it is read as.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Visit {
    tree: usize,
    path: String,
    role: Role,
}

struct Walk<'w> {
    evaluator: &'w Evaluator,
    options: &'w RenderOptions,
    trees: Vec<Tree>,
    queue: VecDeque<(Visit, Reach)>,
    seen: BTreeMap<Visit, (Examined, Reach)>,
    survey: Survey,
    progress: &'w dyn Fn(usize, usize),
}

impl Evaluator {
    /// With a swap in `options`, only the files that it brings are reported.
    pub fn survey(&self, options: &RenderOptions, progress: &dyn Fn(usize, usize)) -> Survey {
        let (trees, queue, seen, survey) = Default::default();
        let mut walk = Walk { evaluator: self, options, trees, queue, seen, survey, progress };
        walk.find_trees();
        walk.start_at_tops();
        walk.follow();
        walk.visit_the_rest();
        progress(1, 1);
        walk.finish()
    }
}

impl Walk<'_> {
    fn with_run<T>(&self, work: impl for<'a> FnOnce(&Run<'a>) -> T) -> T {
        let request = Request::bare(MinionId::new("lint").expect("it is a valid id"));
        work(&Run::new(self.evaluator, &Arena::default(), &request, self.options))
    }

    fn find_trees(&mut self) {
        let (environments, faults) = self.with_run(|run| {
            let compilation = Compilation::new(run, Environment::configured(run, "base"), None, None);
            let of_git = Sources::new(&compilation, "base").git_environments().into_iter().map(|it| (it, true));
            let all = Vec::from_iter(compilation.environments.iter().map(|it| (it.clone(), false)).chain(of_git));
            (
                all,
                run.take_faults()
                    .into_iter()
                    .map(|fault| (fault.kind == Kind::Warning, run.report(fault)))
                    .collect::<Vec<_>>(),
            )
        });
        faults.into_iter().for_each(|(is_warning, report)| self.survey.add(report, !is_warning));
        for (environment, is_git) in environments {
            let mut tree = Tree { environment, is_git, files: <_>::default(), sls: <_>::default(), is_whole: true };
            for (position, root) in tree.environment.roots.iter().enumerate().rev() {
                match root.paths() {
                    Ok(paths) => tree.files.extend(paths.into_iter().map(|path| (path, position))),
                    Err(cause) => {
                        tree.is_whole = false;
                        self.survey.add(SlsError::new(Kind::Stopped, Failure::new("read", cause)).report(false), true);
                    }
                }
            }
            for (path, stem) in tree.files.keys().filter_map(|path| Some((path, path.strip_suffix(".sls")?))) {
                // `a.sls` sorts before `a/init.sls`, and comes before it in Salt too.
                let name = stem.strip_suffix("/init").unwrap_or(stem).replace('/', ".");
                tree.sls.entry(name).or_insert_with(|| path.clone());
            }
            self.trees.push(tree);
        }
    }

    fn start_at_tops(&mut self) {
        let path = &self.evaluator.config.pillar.state_top;
        for (position, _) in self.trees.iter().enumerate().filter(|(_, tree)| tree.files.contains_key(path)) {
            self.queue.push_back((Visit { tree: position, path: path.clone(), role: Role::Top }, Reach::Yes));
        }
        let has_sls = |tree: &&Tree| tree.is_whole && !tree.sls.is_empty();
        if let Some(tree) = self.trees.iter().find(has_sls).filter(|_| self.queue.is_empty()) {
            let root = &tree.environment.roots[tree.files.values().copied().min().unwrap_or_default()];
            let failure = Failure::new("top", "there is no such top file, so no SLS is read from this tree");
            let report = SlsError::new(Kind::Warning, failure.in_file(&root.snapshot.location(path))).report(false);
            self.survey.add(report, false);
        }
    }

    fn follow(&mut self) {
        while let Some((visit, reach)) = self.queue.pop_front() {
            if self.seen.get(&visit).is_some_and(|(_, known)| *known >= reach) {
                continue;
            }
            let examined = self.seen.remove(&visit).map_or_else(|| self.examine(&visit), |(examined, _)| examined);
            for link in &examined.links {
                let (found, is_sure) = self.resolve(&visit, link);
                let reach = if is_sure || reach < Reach::Perhaps { reach } else { Reach::Perhaps };
                self.queue.extend(found.unwrap_or_default().into_iter().map(|next| (next, reach)));
            }
            self.seen.insert(visit, (examined, reach));
        }
    }

    fn examine(&self, visit: &Visit) -> Examined {
        (self.progress)(
            self.seen.len(),
            self.trees.iter().map(|tree| tree.files.len()).sum::<usize>().max(self.seen.len() + 1),
        );
        let Ok(path) = RelPath::new(&visit.path) else { return Examined::default() };
        self.with_run(|run| file::examine(run, &self.trees[visit.tree].environment, &path, visit.role))
    }

    /// The files that a link leads to, or `None` if that cannot be told, and whether it surely can lead to them.
    fn resolve(&self, from: &Visit, link: &Link) -> (Option<Vec<Visit>>, bool) {
        let own = &self.trees[from.tree];
        let named = |env: &String| {
            let mut of_roots = self.trees.iter().map(|tree| (!tree.is_git).then_some(&tree.environment.name));
            if *env == own.environment.name {
                Some(from.tree)
            } else {
                of_roots.position(|name| name == Some(env)).filter(|_| !own.is_git)
            }
        };
        let position = link.env.as_ref().map_or(Some(from.tree), named);
        let tree = &self.trees[position.unwrap_or(from.tree)];
        let is_named_by_path = matches!(link.role, Role::Template { .. } | Role::Yaml { .. });
        let paths: Vec<&String> = link
            .names
            .iter()
            .flat_map(|name| match (is_named_by_path, glob::has_magic(name)) {
                (true, true) => tree.files.keys().filter(|path| glob::matches(name, path)).collect(),
                (true, false) => Vec::from_iter(tree.files.get_key_value(name).map(|(path, _)| path)),
                (false, true) => {
                    tree.sls.iter().filter(|(own, _)| glob::matches(name, own)).map(|(_, path)| path).collect()
                }
                (false, false) => {
                    Vec::from_iter(paths_of(name).find_map(|path| Some(tree.files.get_key_value(path.as_str())?.0)))
                }
            })
            .collect();
        let is_vague = link.is_computed && (is_named_by_path || link.names.iter().any(|name| name.starts_with('*')));
        let role = if is_vague && is_named_by_path { Role::Unknown } else { link.role };
        let is_top =
            |path: &String| role == Role::Sls && link.is_computed && *path == self.evaluator.config.pillar.state_top;
        let visit = |path: &String| Visit { tree: position.unwrap_or(from.tree), path: path.clone(), role };
        let visits = Vec::from_iter(paths.into_iter().filter(|path| !is_top(path)).map(visit));
        let is_known = !visits.is_empty() || position.is_some() && tree.is_whole && !link.is_computed;
        (is_known.then_some(visits), position.is_some() && !is_vague)
    }

    /// A file that another of them imports is no SLS, so the imports go first.
    fn visit_the_rest(&mut self) {
        let mut left = Vec::new();
        for (position, path) in self.files_left(Reach::No) {
            let role = if path.ends_with(".sls") { Role::Sls } else { Role::Template { is_for_sls: true } };
            let visit = Visit { tree: position, path, role };
            let examined = self.examine(&visit);
            for link in examined.links.iter().filter(|link| link.role != Role::Sls) {
                self.queue
                    .extend(self.resolve(&visit, link).0.unwrap_or_default().into_iter().map(|next| (next, Reach::No)));
            }
            left.push((visit, examined));
        }
        let imported = BTreeSet::from_iter(self.queue.iter().map(|(visit, _)| (visit.tree, visit.path.clone())));
        left.retain(|(visit, _)| !imported.contains(&(visit.tree, visit.path.clone())));
        self.seen.extend(left.into_iter().map(|(visit, examined)| (visit, (examined, Reach::No))));
        self.follow();
    }

    /// The SLS files and templates that no visit with at least this reach has been to, in any tree.
    fn files_left(&self, least: Reach) -> Vec<(usize, String)> {
        let visited = self
            .seen
            .iter()
            .filter(|(visit, (_, reach))| *reach >= least && (least > Reach::No || visit.role != Role::Unknown));
        let mut known = BTreeSet::from_iter(visited.map(|(visit, _)| self.trees[visit.tree].identity(&visit.path)));
        let is_pillar = |path: &&String| {
            let is_hidden =
                path.split('/').any(|part| part.starts_with('.') || self.evaluator.config.file_ignore.matches(part));
            !is_hidden && [".sls"].iter().chain(&TEMPLATE_ENDINGS).any(|end| path.ends_with(end))
        };
        let all = self
            .trees
            .iter()
            .enumerate()
            .flat_map(|(position, tree)| tree.files.keys().filter(is_pillar).map(move |path| (position, path)));
        all.filter(|(position, path)| known.insert(self.trees[*position].identity(path)))
            .map(|(position, path)| (position, path.clone()))
            .collect()
    }

    fn finish(mut self) -> Survey {
        let mut survey = std::mem::take(&mut self.survey);
        let mut counted = BTreeSet::new();
        for (visit, (examined, reach)) in
            self.seen.iter().filter(|(visit, _)| self.is_asked_about(visit.tree, &visit.path))
        {
            counted.insert(self.trees[visit.tree].identity(&visit.path));
            for (report, is_certain) in &examined.faults {
                survey.add(report.clone(), *is_certain && *reach == Reach::Yes);
            }
            let paths = || self.trees[visit.tree].files.keys();
            let is_anywhere = |ending: &String| paths().any(|path| Path::new(path).ends_with(ending));
            for link in examined.links.iter().filter(|it| !it.may_be_missing && !it.ending.iter().any(is_anywhere)) {
                let Some(found) = self.resolve(visit, link).0 else { continue };
                let is_error = link.is_certain && *reach == Reach::Yes;
                if found.is_empty() {
                    survey.add(self.missing(visit, link), is_error);
                }
                for absent in found.iter().filter(|it| self.seen.get(it).is_some_and(|(it, _)| it.is_absent)) {
                    let cause = format!("{} is a link that leads nowhere, or no plain file", shorten(&absent.path));
                    survey.add(Report { cause, ..self.missing(visit, link) }, is_error && !link.is_computed);
                }
            }
        }
        survey.files = counted.len();
        if self.trees.iter().all(|tree| tree.is_whole) && self.seen.keys().any(|visit| visit.role == Role::Top) {
            survey.unused = self.unused();
        }
        survey
    }

    fn missing(&self, from: &Visit, link: &Link) -> Report {
        let tree = &self.trees[from.tree];
        let name = link.names.last().map_or("", String::as_str);
        let stem = shorten(&name.replace('.', "/"));
        let (kind, cause) = match link.role {
            _ if link.is_secret => (Kind::Missing, MISSING_IN_SECRET.into()),
            Role::Sls | Role::Top if glob::has_magic(name) => {
                (Kind::Missing, format!("no SLS matches '{}'", shorten(name)))
            }
            Role::Sls | Role::Top => (
                Kind::Missing,
                format!("there is no {stem}.sls and no {stem}/init.sls{}", suggestion(name, tree.sls.keys())),
            ),
            _ => (
                Kind::Render,
                format!("cannot find the file '{}'{}", shorten(name), suggestion(name, tree.files.keys())),
            ),
        };
        let env = link.env.as_deref().unwrap_or(&tree.environment.name);
        let sls = Some(if link.is_secret { MASK } else { name }).filter(|_| kind == Kind::Missing);
        let mut failure = Failure { cause, ..link.failure.clone() };
        failure.spot.iter_mut().for_each(|spot| spot.origin = tree.place(&from.path).source);
        SlsError::new(kind, failure).about(env, sls).report(false)
    }

    /// A file counts as used also if its name stands anywhere that a sketch cannot follow.
    fn unused(&self) -> Vec<Place> {
        let reached = self.seen.values().filter(|(_, reach)| *reach > Reach::No);
        let mentions: String = reached.map(|(examined, _)| examined.mentions.as_str()).collect();
        let is_mentioned = |path: &str| {
            let stem = path.strip_suffix(".sls").map(|stem| stem.strip_suffix("/init").unwrap_or(stem));
            mentions.contains(stem.unwrap_or(path).rsplit('/').next().unwrap_or(path))
        };
        let options = &self.evaluator.config.pillar;
        // Nothing tells which files such a source reads, or which of them another environment's top file names.
        if options.sources.iter().any(|entry| matches!(entry.source, Source::Python))
            || options.roots.named(ANY_ENV).is_some() && self.options.swap.is_none()
        {
            return Vec::new();
        }
        let left = self.files_left(Reach::Perhaps).into_iter();
        let left = left.filter(|(tree, path)| self.is_asked_about(*tree, path) && !is_mentioned(path));
        left.map(|(tree, path)| self.trees[tree].place(&path)).collect()
    }

    fn is_asked_about(&self, tree: usize, path: &str) -> bool {
        self.options.swap.is_none() || self.trees[tree].root_of(path).is_proposed
    }
}

impl Tree {
    fn root_of(&self, path: &str) -> &Root {
        &self.environment.roots[self.files[path]]
    }

    fn place(&self, path: &str) -> Place {
        let root = self.root_of(path);
        let inner = RelPath::new(path).ok().and_then(|path| root.inner(&path));
        let path = root.snapshot.location(inner.as_ref().map_or(path, RelPath::as_str));
        Place { path: Some(path), line: None, source: root.snapshot.origin().map(String::from) }
    }

    /// The same for a file that several trees have.
    fn identity(&self, path: &str) -> (Option<String>, Option<String>) {
        let Place { path, source, .. } = self.place(path);
        (path, source)
    }
}

impl Survey {
    /// What only the master could tell is no fault of the tree.
    fn add(&mut self, report: Report, is_error: bool) {
        let is_same = |known: &Report| (&known.place, &known.cause) == (&report.place, &report.cause);
        if self.errors.iter().any(is_same) {
            return;
        }
        if is_error && !report.needs_master() {
            self.warnings.retain(|known| !is_same(known));
            self.errors.push(report);
        } else if !self.warnings.iter().any(is_same) {
            self.warnings.push(report);
        }
    }
}
