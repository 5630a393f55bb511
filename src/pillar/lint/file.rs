//! Examines one file by itself: its faults, and the names of the files that it leads to.

use std::rc::Rc;

use super::sketches::{self, Verdict};
use crate::config::sources::Source;
use crate::model::text::{normalize_path, without_bom};
use crate::model::{RelPath, Value, target};
use crate::pillar::includes::{self, Include};
use crate::pillar::top::{Target, Top};
use crate::render::jinja::{Import, Output, Place, SourceFile, holes_as_glob};
use crate::render::{Document, Failure, RenderContext, gpg};
use crate::sls::compilation::Compilation;
use crate::sls::environment::{Environment, File};
use crate::sls::fault::{Kind, SlsError};
use crate::sls::run::Run;
use crate::sls::scope::Scope;
use crate::store::pillar_errors::Report;

/// What a file is read as. Those that are imported have the Jinja options of their importer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Top,
    Sls,
    Template {
        is_for_sls: bool,
    },
    Yaml {
        is_for_sls: bool,
    },
    /// A computed name fits it, which says nothing of what it holds.
    Unknown,
}

/// What one file shows.
#[derive(Default)]
pub struct Examined {
    /// With whether it is there whatever the grains are.
    pub faults: Vec<(Report, bool)>,
    pub links: Vec<Link>,
    /// Text that may name files in ways which `links` lacks.
    pub mentions: String,
    /// It is listed and cannot be opened, as a link that leads nowhere is.
    pub is_absent: bool,
}

/// A place that names other files.
pub struct Link {
    /// Paths or SLS names, which may be globs. It is missing if none of them is there.
    pub names: Vec<String>,
    pub role: Role,
    /// `None` for the file's own.
    pub env: Option<String>,
    /// A part of the name is printed by the template.
    pub is_computed: bool,
    pub is_certain: bool,
    pub may_be_missing: bool,
    /// For a name that is relative to an unknown folder: it is missing only if no path ends so.
    pub ending: Option<String>,
    /// No message may show the names.
    pub is_secret: bool,
    /// The place, without a cause.
    pub failure: Failure,
}

/// What one sketch holds.
#[derive(Default)]
struct Content {
    faults: Vec<SlsError>,
    links: Vec<Link>,
}

struct Examiner<'e, 'a> {
    run: &'e Run<'a>,
    compilation: &'e Compilation<'e, 'a>,
    environment: &'e Environment,
    file: File<'a>,
    role: Role,
    sls: &'e str,
}

pub fn examine(run: &Run<'_>, environment: &Environment, path: &RelPath, role: Role) -> Examined {
    let compilation = Compilation::new(run, Vec::new(), None, None);
    let stem = path.as_str().strip_suffix(".sls").filter(|_| role == Role::Sls).unwrap_or_default();
    let sls = stem.strip_suffix("/init").unwrap_or(stem).replace('/', ".");
    let work = || match environment.read(run, path) {
        _ if role == Role::Unknown => Ok(Examined::default()),
        Ok(Some(file)) => Examiner { run, compilation: &compilation, environment, file, role, sls: &sls }.examine(),
        other => other.map(|_| Examined { is_absent: true, ..Examined::default() }),
    };
    let (failure, is_certain) = match run.config.limits.render_budget().run(work) {
        Ok(Ok(examined)) => return examined,
        Ok(Err(failure)) => (failure, true),
        Err(abort) => (Failure::new("lint", format!("it was not examined: {abort}")).in_file(path.as_str()), false),
    };
    let text = environment.find(run, path).ok().flatten().map(|(text, ..)| String::from_utf8_lossy(&text).into_owned());
    let faults = vec![(report(run, environment, role, &sls, failure), is_certain)];
    Examined { faults, mentions: text.unwrap_or_default(), ..Examined::default() }
}

fn report(run: &Run<'_>, environment: &Environment, role: Role, sls: &str, failure: Failure) -> Report {
    let kind = if role == Role::Top { Kind::TopRender } else { Kind::Render };
    run.report(SlsError::new(kind, failure).about(&environment.name, Some(sls).filter(|sls| !sls.is_empty())))
}

impl<'a> Examiner<'_, 'a> {
    fn examine(&self) -> Result<Examined, Failure> {
        let renderers = &self.run.evaluator.renderers;
        let source = SourceFile { text: without_bom(self.file.source.text), ..self.file.source };
        let (is_for_sls, is_imported) = match self.role {
            Role::Template { is_for_sls } | Role::Yaml { is_for_sls } => (is_for_sls, true),
            role => (role == Role::Sls, false),
        };
        let (has_jinja, can_be_followed) = match self.role {
            Role::Top | Role::Sls => renderers.shape_of(source)?,
            role => (true, matches!(role, Role::Yaml { .. })),
        };
        let outline = has_jinja.then(|| renderers.outline(self.run.arena, source, is_for_sls)).transpose()?;
        let verdict = match &outline {
            _ if !can_be_followed => Verdict { faults: Vec::new(), loaded: Vec::new(), is_partial: true },
            Some(outline) => sketches::judge(outline, source.text, |sketch| self.load(Some(sketch))),
            None => Verdict { faults: Vec::new(), loaded: vec![self.load(None)?], is_partial: false },
        };
        let mut examined = self.gathered(verdict.loaded, verdict.faults);
        if is_imported || !can_be_followed {
            examined.faults.extend(self.damaged_messages(source).map(|failure| (self.report(failure), true)));
        }
        for (text, is_certain) in outline.iter().flat_map(|outline| outline.literal_yaml()) {
            let failure = Document::of_output(source, text).load_yaml(self.run.arena, false).err();
            examined.faults.extend(failure.map(|it| (self.report(Failure { stage: "jinja", ..it }), is_certain)));
        }
        let folder = self.file.relative.rsplit_once('/').map_or("", |(folder, _)| folder);
        let imports = outline.map(|outline| outline.imports(Some(folder).filter(|it| !is_imported && !it.is_empty())));
        for (count, import) in imports.unwrap_or_default().into_iter().enumerate() {
            examined.links.extend(self.link_of(import, folder, is_for_sls, count == 0 && !is_imported));
        }
        // Such a template may look whether a file is there before it names it.
        let is_wary = has_jinja && source.text.contains("_exists");
        examined.links.iter_mut().for_each(|link| link.may_be_missing |= is_wary && !link.is_certain);
        let is_unclear = verdict.is_partial || is_imported;
        let lines =
            source.text.lines().filter(|line| is_unclear || has_jinja && line.contains("salt") && line.contains('/'));
        examined.mentions =
            lines.filter(|line| !line.trim_start().starts_with('#')).flat_map(|line| [line, "\n"]).collect();
        Ok(examined)
    }

    /// What only some sketches have depends on a condition.
    fn gathered(&self, loaded: Vec<Content>, faults: Vec<(Failure, bool)>) -> Examined {
        let count = loaded.len();
        let mut found = Vec::<(Report, bool, usize)>::new();
        let mut links = Vec::<(Link, usize)>::new();
        for Content { faults, links: own } in loaded {
            for fault in faults {
                let is_error = fault.kind != Kind::Warning;
                let report = self.run.report(fault);
                match found
                    .iter_mut()
                    .find(|(known, ..)| (&known.place, &known.cause) == (&report.place, &report.cause))
                {
                    Some((.., times)) => *times += 1,
                    None => found.push((report, is_error, 1)),
                }
            }
            let mut keys = foldhash::HashSet::default();
            let known =
                links.iter().enumerate().map(|(at, (link, _))| (link.key(), at)).collect::<foldhash::HashMap<_, _>>();
            for link in own.into_iter().filter(|link| keys.insert(link.key())) {
                match known.get(&link.key()) {
                    Some(&at) => links[at].1 += 1,
                    None => links.push((link, 1)),
                }
            }
        }
        let faults = faults.into_iter().map(|(failure, is_certain)| (self.report(failure), is_certain));
        Examined {
            faults: faults
                .chain(found.into_iter().map(|(report, is_error, times)| (report, is_error && times >= count)))
                .collect(),
            links: links.into_iter().map(|(link, times)| Link { is_certain: times == count, ..link }).collect(),
            ..Examined::default()
        }
    }

    fn report(&self, failure: Failure) -> Report {
        report(self.run, self.environment, self.role, self.sls, failure)
    }

    /// Sends the file through its renderers, with `sketch` for what Jinja would give.
    fn load(&self, sketch: Option<Output<'a>>) -> Result<Content, Failure> {
        let run = self.run;
        if let (Role::Yaml { .. }, Some(sketch)) = (self.role, sketch) {
            return Document::of_output(self.file.source, sketch)
                .load_yaml(run.arena, false)
                .map(|()| Content::default());
        }
        let mut scope = Scope::new(self.compilation, Some(self.environment), self.file.source);
        scope.sketch = sketch;
        let variables = run.arena.dict([("sls", run.arena.str(self.sls))]);
        let document = scope.render(&run.config.pillar.renderer, variables, self.role == Role::Sls);
        let mut content = Content { faults: run.take_faults(), links: Vec::new() };
        let document = Rc::new(document?);
        match self.role {
            Role::Top => self.read_top(&document, &mut content),
            _ => self.read_sls(&document, &mut content),
        }
        content.faults.extend(run.take_faults());
        content.faults.retain(|fault| holes_as_glob(&fault.failure.cause).is_none());
        Ok(content)
    }

    fn read_top(&self, document: &Rc<Document<'a>>, content: &mut Content) {
        let included = document.value.field("include").and_then(Value::as_items).unwrap_or_default();
        let link = |name: &str, role, env, stage| {
            let failure = document.blame(Failure::new(stage, ""), document.place_of_word(name));
            Link { is_secret: self.run.is_secret(document, name), ..Link::to(vec![name.into()], role, env, failure) }
        };
        content.links.extend(included.iter().filter_map(|name| Some(link(name.as_str()?, Role::Top, None, "top"))));
        let mut top = Top::default();
        // A sketch may lack what a loop or a macro would have put below a key.
        if let Err(failure) =
            self.compilation.add_sections(&mut top, document, !std::ptr::eq(document.text, document.file.text))
        {
            content.faults.push(SlsError::new(Kind::TopShape, failure));
        }
        for section in &top.0 {
            let env = Some(section.env.clone()).filter(|env| holes_as_glob(env).is_none());
            for target in &section.targets {
                content
                    .faults
                    .extend(self.fault_of(target).map(|cause| SlsError::new(Kind::TopRender, target.blame(cause))));
                content.links.extend(target.names.iter().map(|name| Link {
                    may_be_missing: section.excused.contains(name),
                    ..link(name, Role::Sls, env.clone(), "top")
                }));
            }
        }
    }

    fn fault_of(&self, target: &Target<'a>) -> Option<String> {
        let written = format!("{} {}", target.expression, Value::from(target.matcher));
        let is_guess = self.run.config.detached.is_some_and(|detached| detached.is_guess);
        let is_unknown = holes_as_glob(&written).is_some()
            || is_guess && (written.contains("N@") || written.ends_with(" nodegroup"));
        match target.review(&self.compilation.subject()).err().filter(|_| !is_unknown)? {
            error @ target::Error::Malformed(_) => Some(format!("{error}; it never matches")),
            error => Some(error.to_string()),
        }
    }

    fn read_sls(&self, document: &Rc<Document<'a>>, content: &mut Content) {
        let run = self.run;
        let is_as_written = std::ptr::eq(document.text, document.file.text);
        let about = |kind, failure| SlsError::new(kind, failure).about(&self.environment.name, Some(self.sls));
        let Some(data) = document.value.as_dict() else {
            let is_wrong = document.value.is_truthy() && (is_as_written || document.value.as_str().is_none());
            return content.faults.extend(is_wrong.then(|| about(Kind::NotMapping, includes::not_a_mapping(document))));
        };
        match data.field("include") {
            Some(Value::List(entries)) => {
                for name in entries.iter().filter_map(|entry| Some(Include::read(entry, &mut None)?.name)) {
                    let names = includes::meanings(self.sls, self.file, name).into();
                    let failure = document.blame(Failure::new("include", ""), document.place_of_word(name));
                    let is_secret = run.is_secret(document, name);
                    content.links.push(Link { is_secret, ..Link::to(names, Role::Sls, None, failure) });
                }
            }
            Some(other) if is_as_written => {
                content.faults.push(about(Kind::IncludeNotList, includes::not_a_list(document, other)))
            }
            _ => {}
        }
        run.note_document(document);
        self.compilation.decrypt_paths(data);
        if run.config.pillar.sources.iter().any(|entry| matches!(entry.source, Source::Gpg)) {
            let mut failed = Vec::new();
            run.evaluator.renderers.decrypt(run, data.into(), &mut failed);
            run.report_undecrypted(failed, || Kind::Source("gpg".into()));
        }
        content.faults.extend(run.take_faults());
        run.warn_of_ciphertext(data);
        // The file may be included below a key that `decrypt_pillar` names.
        let kind = if run.config.pillar.decrypt_paths.is_empty() { Kind::Render } else { Kind::Warning };
        let is_broken = gpg::broken_message(document.text.as_bytes()).is_some();
        let kind = if is_broken { Kind::Render } else { kind };
        content.faults.extend(run.take_faults().into_iter().map(|fault| about(kind.clone(), fault.failure)));
        run.undecrypted.take();
    }

    /// For a file whose messages some other file's stage may open.
    fn damaged_messages(&self, source: SourceFile<'a>) -> impl Iterator<Item = Failure> {
        let broken = gpg::broken_message(source.text.as_bytes()).and_then(|(at, lack)| {
            let before = &source.text[..at];
            let is_plain = !before.rsplit('\n').next()?.contains(['{', '#', '\'', '"']);
            let place = Place { file: source, line: before.matches('\n').count() as u32 + 1 };
            is_plain.then(|| Failure::new("gpg", format!("this PGP message has no {lack} line")).at(place))
        });
        let whole = gpg::messages(source.text.as_bytes()).filter_map(move |span| {
            let (before, armored) = (&source.text[..span.start], &source.text[span]);
            let is_plain = !armored.contains(['{', '#', '\'', '"']) && armored.len() > 128;
            let error = gpg::open(self.run.key_ring(), armored.as_bytes(), self.run.config.limits.secret_bytes)
                .err()
                .filter(|_| is_plain)?;
            let line = before.matches('\n').count() as u32 + 1;
            Some(Failure::new("gpg", error.to_string()).at(Place { file: source, line }))
        });
        whole.chain(broken)
    }

    /// What a relative name starts from moves with each import, so it is known only for the first.
    fn link_of(&self, import: Import<'a>, folder: &str, is_for_sls: bool, knows_folder: bool) -> Option<Link> {
        let Import { name, place, is_certain, may_be_missing, is_yaml } = import;
        let is_relative = matches!(name.split('/').next(), Some("." | ".."));
        let ending = (is_relative && !knows_folder).then(|| normalize_path(&name).trim_start_matches("../").to_owned());
        let path = normalize_path(&if is_relative { format!("./{folder}/{name}") } else { name });
        let role = if is_yaml { Role::Yaml { is_for_sls } } else { Role::Template { is_for_sls } };
        let is_computed = path.contains('*');
        let link = Link::to(vec![path.clone()], role, None, Failure::new("jinja", "").at(place));
        (!path.starts_with('/')).then_some(Link { is_certain, may_be_missing, is_computed, ending, ..link })
    }
}

impl Link {
    fn to(names: Vec<String>, role: Role, env: Option<String>, failure: Failure) -> Link {
        let is_computed = names.iter().any(|name| holes_as_glob(name).is_some());
        let names = names.into_iter().map(|name| holes_as_glob(&name).unwrap_or(name)).collect();
        Link {
            names,
            role,
            env,
            is_computed,
            is_certain: true,
            may_be_missing: false,
            ending: None,
            is_secret: false,
            failure,
        }
    }

    fn key(&self) -> (Vec<String>, Option<String>) {
        (self.names.clone(), self.env.clone())
    }
}
