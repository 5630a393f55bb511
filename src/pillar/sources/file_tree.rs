//! `ext_pillar: file_tree`: directories become mappings, and files their values.
//!
//! In Salt 3007: `salt.pillar.file_tree.ext_pillar`.

use std::path::Path;

use super::Sources;
use crate::config::sources::FileTree;
use crate::model::text::{normalize_path, shorten};
use crate::model::{Dict, Value, budget, glob, merge};
use crate::render::jinja::SourceFile;
use crate::render::{Failure, shebang};
use crate::sls::environment::Environment;
use crate::sls::location::{Location, Node, join};
use crate::sls::scope::Scope;
use crate::sls::trace::Layer;

impl<'a> Sources<'_, '_, 'a> {
    pub(super) fn file_tree(&self, options: &'a FileTree) -> Result<&'a Dict<'a>, Failure> {
        let arena = self.run.arena;
        let data = self.run.arena.empty_dict();
        self.run.watch(&options.watched, None).map_err(|loss| self.in_configuration("file_tree", loss))?;
        for root in self.tree_roots(&options.root_dir).map_err(|cause| self.in_configuration("file_tree", cause))? {
            let groups = root.child("nodegroups");
            let mut tops = Vec::new();
            if node(&groups)?.is_some() {
                for name in groups.names().map_err(unreadable(&groups))? {
                    tops.extend(self.is_in_nodegroup(&name)?.then(|| groups.child(&name)));
                }
            }
            tops.push(root.child("hosts").child(self.run.request.id.as_str()));
            for top in tops {
                if node(&top)?.is_some() {
                    merge::update(arena, data, self.folder(options, &top, &mut Vec::new())?, false);
                }
            }
        }
        Ok(data)
    }

    /// A relative `root_dir` is looked for in each root of the pillarenv.
    fn tree_roots(&self, root_dir: &str) -> Result<Vec<Location<'_, 'a>>, String> {
        let mut paths = vec![root_dir.to_owned()];
        if Path::new(root_dir).is_relative() {
            let pillarenv = self.compilation.pillarenv.ok_or("root_dir is relative, and there is no pillarenv")?;
            let roots = self.compilation.environment(pillarenv).into_iter().flat_map(|environment| &environment.roots);
            paths = roots.map(|root| normalize_path(&join(&root.path, root_dir))).collect();
        }
        let mut roots = Vec::new();
        for path in &paths {
            let root = Location::new(self.compilation, path)?;
            roots.extend((root.node()? == Some(Node::Directory)).then_some(root));
        }
        match (roots.is_empty(), paths.is_empty()) {
            (true, true) => Err("root_dir is relative, and pillar_roots lacks the pillarenv".into()),
            (true, false) => Err(format!("root_dir: there is no directory {}", shorten(&paths.join(" or ")))),
            _ => Ok(roots),
        }
    }

    /// `keys` lead from the top of the tree to this folder.
    fn folder(
        &self,
        options: &FileTree,
        folder: &Location<'_, 'a>,
        keys: &mut Vec<&'a str>,
    ) -> Result<&'a Dict<'a>, Failure> {
        let _level = budget::descend();
        let arena = self.run.arena;
        let data = self.run.arena.empty_dict();
        let mut files = Vec::new();
        for name in folder.names().map_err(unreadable(folder))? {
            let entry = folder.child(&name);
            let name = arena.text(&name);
            if node(&entry)? != Some(Node::Directory) {
                files.push((name, entry));
                continue;
            }
            keys.push(name);
            let is_entered = options.follow_dir_links || !entry.is_link().map_err(unreadable(&entry))?;
            data.push_new(
                name.into(),
                if is_entered { self.folder(options, &entry, keys)? } else { arena.empty_dict() }.into(),
            );
            keys.pop();
        }
        for (name, file) in files {
            // Salt matches the files at the top as `./name`.
            let relative = format!("{}/{name}", if keys.is_empty() { ".".into() } else { keys.join("/") });
            let keeps_newline = options.keep_newline.iter().any(|pattern| glob::matches(pattern, &relative));
            keys.push(name);
            data.push_new(name.into(), self.leaf(options, &file, keeps_newline, keys)?);
            keys.pop();
        }
        Ok(data)
    }

    fn leaf(
        &self,
        options: &FileTree,
        file: &Location<'_, 'a>,
        keeps_newline: bool,
        keys: &[&'a str],
    ) -> Result<Value<'a>, Failure> {
        let run = self.run;
        let arena = self.run.arena;
        let value = if options.template {
            let source = file.read_source()?;
            let text = source.text.strip_suffix('\n').filter(|_| !keeps_newline).unwrap_or(source.text);
            self.rendered(options, SourceFile { text, ..source })?
        } else {
            let content = file.read().map_err(unreadable(file))?;
            let content = content.strip_suffix(b"\n").filter(|_| !keeps_newline).unwrap_or(content);
            // Later sources, and templates with `ext_pillar_first`, get bytes from Salt.
            Value::Bytes(content)
        };
        if let Some((&name, folders)) = keys.split_last() {
            run.observe(|trace| {
                let shown = value.as_bytes().map_or(value, Value::from_bytes);
                let mut layer = Layer::named(arena.dict([(name, shown)]), &file.path);
                layer.nest(folders.iter().copied());
                trace.layers.push(layer);
            });
        }
        Ok(value)
    }

    fn rendered(&self, options: &FileTree, file: SourceFile<'a>) -> Result<Value<'a>, Failure> {
        let fail = |cause: String| Failure::new("file_tree", cause).in_file(file.name);
        let pipeline = shebang(file.text).or(options.render_default.as_deref());
        let pipeline = pipeline.ok_or_else(|| fail("the file has no #! line, and render_default is not set".into()))?;
        let barred = &options.renderer_blacklist;
        let allowed = &options.renderer_whitelist;
        for name in pipeline.split('|').filter_map(|stage| stage.split_whitespace().next()).map(str::to_owned) {
            if barred.contains(&name) || !allowed.is_empty() && !allowed.contains(&name) {
                return Err(fail(format!("renderer_blacklist or renderer_whitelist bars '{}'", shorten(&name))));
            }
        }
        let state_tree = Environment::of_file_roots(self.run, "base").map_err(fail)?;
        let scope = Scope::new(self.compilation, Some(&state_tree), file);
        let variables = scope.variables("", Some(file.name), None)?;
        variables.insert("opts", self.opts().into());
        Ok(scope.render(pipeline, variables, false)?.value)
    }
}

fn node(location: &Location<'_, '_>) -> Result<Option<Node>, Failure> {
    location.node().map_err(unreadable(location))
}

pub(super) fn unreadable(location: &Location<'_, '_>) -> impl Fn(String) -> Failure {
    |cause| Failure::new("read", cause).in_file(&location.path)
}
