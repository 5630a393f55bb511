//! Runs a file through its renderers.
//!
//! In Salt 3007: `salt.template.compile_template`.

use std::sync::Arc;

use super::gpg::{self, KeyRing, Plaintexts, may_hold_message};
use super::jinja::{self, SourceFile, Syntax, TemplateHost, Templates};
use super::secrets::{Secrets, mask_quoted};
use super::stages::{Stage, Stages, shebang};
use super::{Document, Failure};
use crate::config::{Config, Diagnostic};
use crate::model::text::{is_space, without_bom};
use crate::model::{Arena, Dict, Value, budget, json};
use crate::yaml::{self, Dialect, KeyOffsets, Provenance};

/// What the renderers keep between requests.
pub struct Renderers {
    config: Arc<Config>,
    pub templates: Templates,
    plaintexts: Plaintexts,
    sls_syntax: Syntax,
    top_syntax: Syntax,
    pub warnings: Vec<Diagnostic>,
}

/// What a request gives the renderers.
pub trait RenderContext<'a> {
    fn arena(&self) -> &'a Arena;
    /// The id of the minion that the render is for.
    fn minion(&self) -> &str;
    fn key_ring(&self) -> &KeyRing;
    fn secrets(&self) -> &Secrets;
    fn caution(&self, failure: Failure);
}

/// The renderers that the site's Salt has.
pub trait ForeignRenderers<'a> {
    /// Whether one of them takes the place of ours.
    fn replace(&self, name: &str) -> Result<bool, String>;
    fn render(
        &self,
        name: &str,
        argument: &str,
        data: Value<'a>,
        variables: &'a Dict<'a>,
    ) -> Result<Value<'a>, Failure>;
}

/// One file to render, with its variables and its ways to the outside.
pub struct Job<'j, 'a> {
    pub file: SourceFile<'a>,
    /// Stands for what Jinja would make of it.
    pub sketch: Option<jinja::Output<'a>>,
    /// The pipeline of a file without a `#!` line.
    pub default: &'j str,
    pub outside: &'j dyn TemplateHost<'a>,
    pub foreign: &'j dyn ForeignRenderers<'a>,
    pub variables: &'a Dict<'a>,
    /// `jinja_sls_env` applies, and not `jinja_env`.
    pub is_sls: bool,
    /// The variables may hold plaintext.
    pub sees_secrets: bool,
    /// Note the values that are computed from secrets.
    pub traced: bool,
    /// Keep where each key was written, which the cache of loaded YAML does not.
    pub locates_keys: bool,
}

/// A message that would not decrypt.
pub struct Undecrypted<'a> {
    /// The text from the start of the message.
    pub armored: &'a str,
    pub error: gpg::Error,
}

impl Renderers {
    pub fn new(config: Arc<Config>) -> Result<Self, Diagnostic> {
        let mut warnings = Vec::new();
        Stages::parse(&config.pillar.renderer, &config.pillar, &|_| Ok(false))
            .map_err(|fault| Diagnostic::error(format!("renderer: {fault}")).at(config.places.of("renderer")))?;
        Ok(Renderers {
            templates: Templates::new(config.limits.template_cache_bytes, config.limits.yaml_cache_bytes),
            plaintexts: Plaintexts::new(config.limits.plaintext_cache_bytes),
            sls_syntax: syntax(&config, "jinja_sls_env", &mut warnings)?,
            top_syntax: syntax(&config, "jinja_env", &mut warnings)?,
            warnings,
            config,
        })
    }

    pub fn render<'a>(&self, around: &dyn RenderContext<'a>, job: &Job<'_, 'a>) -> Result<Document<'a>, Failure> {
        let file = SourceFile { text: without_bom(job.file.text), ..job.file };
        let mut document = Document::unrendered(file);
        if file.text.chars().all(is_space) {
            document.value = around.arena().empty_dict().into();
            return Ok(document);
        }
        let on_first_line = |cause: String| Failure::new("shebang", cause).at(jinja::Place { file, line: 1 });
        let named = shebang(file.text);
        if named.is_some() && file.text.len() != job.file.text.len() {
            around.caution(on_first_line("stock Salt ignores this line, because a byte order mark precedes it".into()));
        }
        let Stages { stages, barred } =
            Stages::parse(named.unwrap_or(job.default), &self.config.pillar, &|name| job.foreign.replace(name))
                .map_err(on_first_line)?;
        for name in barred {
            around.caution(on_first_line(format!(
                "'{name}' is skipped: renderer_blacklist or renderer_whitelist bars it"
            )));
        }

        let secrets_before = around.secrets().count();
        let mut previous = None;
        for stage in stages {
            let follows_template =
                matches!(previous.replace(stage), None | Some(Stage::Jinja { .. } | Stage::Python { .. }));
            if stage == (Stage::Jinja { from_string: false }) && !follows_template {
                return Err(on_first_line("jinja needs its -s option to take another renderer's output".into()));
            }
            let has_met_secrets =
                || stage != Stage::Gpg && (job.sees_secrets || around.secrets().count() > secrets_before);
            document.tainted |= has_met_secrets();
            let outcome = budget::catch(|| self.run(around, job, stage, &mut document)).unwrap_or_else(|abort| {
                let failure = Failure::new(stage.name(), abort.to_string()).in_file(file.name);
                Err(Failure { abort: Some(abort), ..failure })
            });
            if let Err(mut failure) = outcome {
                if has_met_secrets() {
                    failure.cause = mask_quoted(&failure.cause, file.text);
                }
                return Err(failure);
            }
        }
        if job.traced && document.tainted {
            around.secrets().add_computed(document.value, file.text);
        }
        Ok(document)
    }

    /// Finds the faults that show before a template runs.
    pub fn review(&self, file: SourceFile<'_>, is_sls: bool) -> Result<(), Failure> {
        let file = SourceFile { text: without_bom(file.text), ..file };
        let (has_jinja, _) = self.shape_of(file)?;
        if has_jinja { self.outline(&Arena::default(), file, is_sls).map(drop) } else { Ok(()) }
    }

    /// Whether the file's first renderer is Jinja, and whether those after it only read data.
    pub fn shape_of(&self, file: SourceFile<'_>) -> Result<(bool, bool), Failure> {
        let options = &self.config.pillar;
        let stages = Stages::parse(shebang(file.text).unwrap_or(&options.renderer), options, &|_| Ok(false));
        let stages = stages.map_err(|cause| Failure::new("shebang", cause).at(jinja::Place { file, line: 1 }))?.stages;
        let has_jinja = matches!(stages.first(), Some(Stage::Jinja { .. }));
        let is_code = |stage: &Stage<'_>| matches!(stage, Stage::Jinja { .. } | Stage::Python { .. });
        Ok((has_jinja, !stages.iter().skip(has_jinja.into()).any(is_code)))
    }

    pub fn outline<'a>(
        &self,
        arena: &'a Arena,
        file: SourceFile<'a>,
        is_sls: bool,
    ) -> Result<jinja::Outline<'a>, Failure> {
        let syntax = if is_sls { &self.sls_syntax } else { &self.top_syntax };
        Ok(jinja::outline(arena, file, &jinja::Options { syntax, strict: true, salt_extensions: true })?)
    }

    /// Decrypts the texts in `value`, in place where it is a list or a dict.
    pub fn decrypt<'a>(
        &self,
        around: &dyn RenderContext<'a>,
        value: Value<'a>,
        failed: &mut Vec<Undecrypted<'a>>,
    ) -> Value<'a> {
        let _level = budget::descend();
        match value {
            Value::Dict(dict) => {
                for (key, old) in dict.iter().filter(|&(_, old)| may_hold_message(old)) {
                    dict.insert(key, self.decrypt(around, old, failed));
                }
            }
            Value::List(list) => {
                for (index, old) in list.iter().enumerate().filter(|&(_, old)| may_hold_message(old)) {
                    let new = self.decrypt(around, old, failed);
                    list.edit(|items| items[index] = new);
                }
            }
            _ => {
                let Some(text) = value.as_bytes().filter(|text| gpg::has_message(text)) else { return value };
                let limit = self.config.limits.secret_bytes;
                let decrypted = gpg::decrypt_text(around.key_ring(), &self.plaintexts, text, limit);
                around.secrets().add(decrypted.secrets);
                failed.extend(decrypted.failures.into_iter().map(|gpg::Failure { offset, error }| Undecrypted {
                    armored: text[offset..].utf8_chunks().next().map_or("", |chunk| chunk.valid()),
                    error,
                }));
                // Salt stops at the first failure. The later messages are tried only to report theirs too.
                if self.config.pillar.gpg_decrypt_must_succeed && !failed.is_empty() {
                    return value;
                }
                budget::take(decrypted.text.len());
                // Held rather than copied, so that it is zeroed when the request ends.
                return Value::from_bytes(around.arena().hold(Arc::new(decrypted.text)).as_slice());
            }
        }
        value
    }

    fn run<'a>(
        &self,
        around: &dyn RenderContext<'a>,
        job: &Job<'_, 'a>,
        stage: Stage<'_>,
        document: &mut Document<'a>,
    ) -> Result<(), Failure> {
        let arena = around.arena();
        if stage == Stage::Gpg {
            self.run_gpg(around, document)?;
            stand_in_for_whole_file(around, job, document);
            return Ok(());
        }
        if let Stage::Python { name, argument } = stage {
            document.value = job.foreign.render(name, argument, document.value, job.variables)?;
            document.offsets = None;
            if let Some(text) = document.value.as_str() {
                // Nothing tells which line of the file a line of this came from.
                document.output = jinja::Output::verbatim(SourceFile { text, ..document.file });
                document.text = text;
                document.replaced.clear();
            }
            return Ok(());
        }
        let Some(text) = document.value.as_str() else {
            let cause = format!("{} reads text, but was given a {}", stage.name(), document.value.type_name());
            return Err(Failure::new(stage.name(), cause).at(jinja::Place { file: document.file, line: 1 }));
        };
        document.text = text;
        document.value = match stage {
            Stage::Jinja { .. } => {
                let syntax = if job.is_sls { &self.sls_syntax } else { &self.top_syntax };
                let options =
                    jinja::Options { syntax, strict: !self.config.pillar.allow_undefined, salt_extensions: true };
                let file = SourceFile { text, ..document.file };
                let render = || jinja::render(arena, &self.templates, job.outside, file, &options, job.variables);
                document.output = job.sketch.map_or_else(render, Ok)?;
                document.replaced.clear();
                document.text = document.output.text;
                document.text.into()
            }
            Stage::Json => {
                let start = if text.starts_with("#!") { text.find('\n').map_or(0, |end| end + 1) } else { 0 };
                match text[start..].trim() {
                    "" => arena.empty_dict().into(),
                    _ => json::parse(arena, &text[start..])
                        .map_err(|error| document.parser_failure("json", error.problem, start + error.offset))?,
                }
            }
            _ => {
                let dialect = if stage == Stage::Yaml { Dialect::Renderer } else { Dialect::Extended };
                document.offsets = job.locates_keys.then(KeyOffsets::default);
                let loaded = if job.locates_keys || document.tainted {
                    yaml::load_with_offsets(arena, text, dialect, document.offsets.as_mut())
                } else {
                    let is_written = std::ptr::eq(text, document.file.text);
                    let provenance =
                        if is_written { Provenance::Written } else { Provenance::MadeFor(around.minion()) };
                    self.templates.documents.load(arena, text, dialect, provenance)
                };
                let value =
                    loaded.map_err(|error| document.parser_failure(stage.name(), &error.problem, error.offset))?;
                if value.is_truthy() { value } else { arena.empty_dict().into() }
            }
        };
        Ok(())
    }

    fn run_gpg<'a>(&self, around: &dyn RenderContext<'a>, document: &mut Document<'a>) -> Result<(), Failure> {
        let encrypted = document.value;
        let mut failed = Vec::new();
        let secrets_before = around.secrets().count();
        document.decrypts = true;
        document.value = self.decrypt(around, encrypted, &mut failed);
        let all_opened = failed.is_empty();
        for Undecrypted { armored, error } in failed {
            let failure = |cause| document.blame(Failure::new("gpg", cause), document.place_of_message(armored));
            if self.config.pillar.gpg_decrypt_must_succeed {
                return Err(failure(error.to_string()));
            }
            around.caution(failure(format!("{error}; gpg_decrypt_must_succeed is off, so the ciphertext is served")));
        }
        if let Some(text) = encrypted.as_str().filter(|_| all_opened) {
            let mut from = 0;
            let mut at = 0;
            for (message, length) in gpg::messages(text.as_bytes()).zip(around.secrets().lengths_from(secrets_before)) {
                let start = at + message.start - from;
                (from, at) = (message.end, start + length);
                document.replaced.push((start..at, message));
            }
        }
        Ok(())
    }
}

/// A file that is one message, as with `#!gpg|yaml`, must still give a mapping if only its stand-in is known.
fn stand_in_for_whole_file<'a>(around: &dyn RenderContext<'a>, job: &Job<'_, 'a>, document: &mut Document<'a>) {
    let (Some(text), [(stand_in, _)]) = (document.value.as_str(), &document.replaced[..]) else { return };
    let before = text.get(..stand_in.start).unwrap_or(text);
    let is_alone = before.lines().all(|line| line.trim().is_empty() || line.starts_with('#'));
    if around.key_ring().stand_ins().is_some() && is_alone && stand_in.end == text.len() {
        let sls = Value::from(job.variables.field("sls"));
        let data =
            around.arena().dict([(around.arena().str(format!("encrypted SLS {sls}")), text[before.len()..].into())]);
        document.value = around.arena().str(json::dump(data.into(), json::Style::default()).unwrap_or_default());
    }
}

fn syntax(config: &Config, option: &str, warnings: &mut Vec<Diagnostic>) -> Result<Syntax, Diagnostic> {
    let arena = Arena::default();
    let opts = config.opts();
    let mut syntax = Syntax::default();
    let settings = opts.get(option).and_then(|settings| settings.to_value(&arena).as_dict());
    for (key, value) in settings.iter().flat_map(|settings| settings.iter()) {
        let key = key.to_string();
        let place = config.places.of(&format!("{option}: {key}"));
        match syntax.set(&key, value) {
            Err(fault) if Syntax::knows(&key) => return Err(Diagnostic::error(format!("{option}: {fault}")).at(place)),
            Err(fault) => warnings.push(Diagnostic::warning(format!("{option}: {fault}; it is ignored")).at(place)),
            Ok(()) => {}
        }
    }
    for flag in ["trim_blocks", "lstrip_blocks"] {
        if opts.get(&format!("jinja_{flag}")).is_some_and(|on| on.is_truthy()) {
            syntax.set(flag, true.into())?;
        }
    }
    Ok(syntax)
}
