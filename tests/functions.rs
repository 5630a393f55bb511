//! What the recorded pillar cases cannot hold: servers, git remotes, limits and the wording of failures.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use openssl::asn1::Asn1Time;
use openssl::hash::MessageDigest;
use openssl::pkey::PKey;
use openssl::rsa::Rsa;
use openssl::ssl::{SslAcceptor, SslMethod};
use openssl::x509::extension::SubjectAlternativeName;
use openssl::x509::{X509, X509Name};

struct Site(tempfile::TempDir);

struct Render {
    code: i32,
    /// JSON without white space.
    pillar: String,
    log: String,
}

impl Site {
    fn new(options: &str) -> Self {
        let site = Site(tempfile::tempdir().unwrap());
        site.write("master", format!("root_dir: @ROOT@/run\npillar_roots: {{base: [@ROOT@/pillar]}}\n{options}\n"));
        site.write("grains.json", "{}");
        site.write("pillar/top.sls", "base: {'*': [main]}");
        site
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        let text = str::from_utf8(content.as_ref()).map(|text| text.replace("@ROOT@", self.0.path().to_str().unwrap()));
        fs::write(self.path(name), text.as_ref().map_or(content.as_ref(), String::as_bytes)).unwrap();
    }

    fn render(&self, id: &str) -> Render {
        let mut command = Command::new(env!("CARGO_BIN_EXE_master"));
        command.arg("-c").arg(self.path("master")).args(["pillar", "render", id, "--out", "json", "--grains"]);
        let output =
            command.arg(self.path("grains.json")).env("PATH", format!("{}:/usr/bin:/bin", self.path("bin").display()));
        let output = output.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap().replace(&format!("{}/", self.0.path().display()), "");
        Render {
            code: output.status.code().unwrap(),
            pillar: text(output.stdout).split_whitespace().collect(),
            log: text(output.stderr),
        }
    }

    fn evaluate(&self, expression: &str) -> Render {
        self.write("pillar/main.sls", format!("v: {{{{ ({expression}) | tojson }}}}"));
        self.render("web")
    }
}

impl Render {
    #[track_caller]
    fn gives(self, json: &str) -> Self {
        assert_eq!((self.code, &self.pillar), (0, &format!("{{\"v\":{json}}}")), "{}", self.log);
        self
    }

    #[track_caller]
    fn fails(self, cause: &str) -> Self {
        assert!(
            self.code == 1 && self.pillar.contains("_errors") && self.log.contains(cause),
            "{}{}",
            self.pillar,
            self.log
        );
        self
    }
}

/// Answers by the path; any other path gets a JSON list of the request's line, its authorization and its body.
fn answer(stream: impl Read + Write) -> std::io::Result<()> {
    let mut stream = BufReader::new(stream);
    let head: Vec<_> = (&mut stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
    let mut sent = vec![0; header("content-length: ").parse().unwrap_or(0)];
    stream.read_exact(&mut sent)?;
    let (status, body) = match head.first().and_then(|line| line.split(' ').nth(1)).unwrap_or_default() {
        "/silent" => return stream.read(&mut [0]).map(drop),
        "/gone" => ("404 Not Found", "lost".into()),
        "/moved" => ("302 Found\r\nLocation: /new", String::new()),
        "/huge" => ("200 OK", "x".repeat(1 << 20)),
        _ => (
            "200 OK",
            format!(
                "{:?}",
                [head.first().map_or("", String::as_str), header("authorization: "), &String::from_utf8_lossy(&sent)]
            ),
        ),
    };
    let length = body.len();
    write!(
        stream.get_mut(),
        "HTTP/1.1 {status}\r\nContent-Type: application/json\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{body}"
    )
}

/// The server's URL.
fn serve(tls: Option<SslAcceptor>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("{}://{}", if tls.is_some() { "https" } else { "http" }, listener.local_addr().unwrap());
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let _ = match &tls {
                Some(tls) => tls.accept(stream).map_or(Ok(()), answer),
                None => answer(stream),
            };
        }
    });
    url
}

#[test]
fn http_query_sends_what_it_is_given_and_reports_as_salt_does() {
    let (site, url) = (Site::new(""), serve(None));
    let sent = "method='POST', params={'q': 'a b&c'}, data={'k': 'é'}, username='u', password='p', decode=true";
    site.evaluate(&format!("salt.http.query('{url}/?x=1', {sent}).dict"))
        .gives(r#"["POST/?x=1&q=a+b%26cHTTP/1.1","BasicdTpw","k=%C3%A9"]"#);
    site.evaluate(&format!("salt.http.query('{url}/moved', decode=true).dict[0]")).gives(r#""GET/newHTTP/1.1""#);
    site.evaluate(&format!("salt.http.query('{url}', headers=true).headers['Content-Type']"))
        .gives(r#""application/json""#);
    let gone = site.evaluate(&format!("salt.http.query('{url}/gone')"));
    let gone = gone.gives(r#"{"status":404,"error":"HTTP404:NotFound","body":"lost"}"#);
    assert!(gone.log.contains("http.query to 127.0.0.1 failed: HTTP 404"), "{}", gone.log);
    site.evaluate(&format!("salt.http.query('{url}/gone', raise_error=false, decode=true)")).fails("is not JSON");
    site.evaluate(&format!("salt.http.query('{url}', text_out='/x')")).fails("'text_out' is not supported");
}

#[test]
fn http_query_keeps_to_the_limits() {
    let (site, url) = (Site::new("saltern: {render_seconds: 1, render_output_bytes: 100000}"), serve(None));
    site.evaluate(&format!("salt.http.query('{url}/huge')")).fails("render_output_bytes");
    site.evaluate(&format!("salt.http.query('{url}/silent')")).fails("no answer from 127.0.0.1: the render took");
}

#[test]
fn http_query_trusts_only_a_known_certificate() {
    let key = PKey::from_rsa(Rsa::generate(2048).unwrap()).unwrap();
    let (mut name, mut certificate) = (X509Name::builder().unwrap(), X509::builder().unwrap());
    name.append_entry_by_text("CN", "test").unwrap();
    let name = name.build();
    certificate
        .set_version(2)
        .and(certificate.set_subject_name(&name))
        .and(certificate.set_issuer_name(&name))
        .unwrap();
    certificate.set_not_before(&Asn1Time::from_unix(0).unwrap()).unwrap();
    certificate.set_not_after(&Asn1Time::days_from_now(1).unwrap()).unwrap();
    let address = SubjectAlternativeName::new().ip("127.0.0.1").build(&certificate.x509v3_context(None, None)).unwrap();
    certificate.append_extension(address).and(certificate.set_pubkey(&key)).unwrap();
    certificate.sign(&key, MessageDigest::sha256()).unwrap();
    let (certificate, mut tls) = (certificate.build(), SslAcceptor::mozilla_intermediate_v5(SslMethod::tls()).unwrap());
    tls.set_private_key(&key).and(tls.set_certificate(&certificate)).unwrap();

    let (site, url) = (Site::new(""), serve(Some(tls.build())));
    site.write("ca.pem", certificate.to_pem().unwrap());
    let query = |more| site.evaluate(&format!("salt.http.query('{url}', status=true, {more}).status"));
    let refused = query("").gives("0");
    assert!(refused.log.contains("certificate verify failed"), "{}", refused.log);
    query("ca_bundle='@ROOT@/ca.pem'").gives("200");
    query("verify_ssl=false").gives("200");
    query("ca_bundle='@ROOT@/absent.pem'").fails("cannot use the CA bundle absent.pem");
}

#[test]
fn a_command_keeps_to_the_limits() {
    let site = Site::new("saltern: {render_seconds: 1, render_output_bytes: 100000}");
    site.evaluate("salt.cmd.shell('sleep 600 & sleep 600')")
        .fails("main.sls:1: cmd.shell: the command was killed: the render took");
    site.evaluate("salt.cmd.run('yes')").fails("render_output_bytes");
    site.evaluate("salt.cmd.run('id', runas='nobody')").fails("'runas' is not supported");
}

#[test]
fn a_failed_command_source_tells_only_the_operator_what_it_said() {
    let site = Site::new("ext_pillar: [cmd_yaml: 'echo token-%s >&2; exit 3']");
    let failed = site.evaluate("1").fails("master:3: 'echo' ended with exit status: 3; it said: token-web");
    assert!(!failed.pillar.contains("token"), "{}", failed.pillar);

    let site = Site::new("ext_pillar: [cmd_yaml: 'echo v: %s']");
    site.write("pillar/main.sls", "");
    site.render("wéb-1.example").gives(r#""wéb-1.example""#);
    for id in ["a b", "a;b", "$HOME", "a'b", "a`b`", "*"] {
        site.render(id).fails("is not safe in a command");
    }
}

#[test]
fn bad_options_of_sources_are_all_refused_at_start() {
    let sources = "[cmd_json: {}, file_tree: {root: /x, keep_newline: 1}, stack: {'grain:os': {}}, nodegroups: [a, b]]";
    let refused = Site::new(&format!("ext_pillar: {sources}")).render("web");
    assert_eq!(refused.code, 2);
    for fault in
        ["command must be", "root is not a supported", "keep_newline must", "grain:os must", "takes only pillar_name"]
    {
        assert!(refused.log.contains(fault), "{fault}: {}", refused.log);
    }
}

#[test]
fn a_nested_render_fails_at_its_own_line() {
    let site = Site::new("");
    site.write("inner.sls", "a: 1\nb: {{ nope }}");
    site.evaluate("salt.slsutil.renderer('@ROOT@/inner.sls')")
        .fails("main.sls:1: slsutil.renderer: inner.sls:2: 'nope' is undefined");
    site.evaluate("salt.slsutil.renderer(tplpath)").fails("is there an endless recursion?");

    let site = Site::new("saltern: {render_steps: 100000}");
    site.write("inner.sls", "\n{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}");
    let stopped =
        site.evaluate("salt.slsutil.renderer('@ROOT@/inner.sls')").fails("inner.sls:2: the render took more than");
    assert!(stopped.pillar.contains("stoppedinSLS'main'"), "{}", stopped.pillar);
}

#[test]
fn a_stack_fails_at_the_line_that_was_written() {
    let site = Site::new("ext_pillar: [stack: @ROOT@/stack.cfg]");
    site.write("stack.cfg", "layer.yml");
    site.write("layer.yml", "{# one\ntwo #}\na: 1\nb: c: d\n");
    site.evaluate("1").fails("layer.yml:4: ");
}

#[test]
fn the_mine_is_read_in_either_layout_and_as_its_owner_allows() {
    let site = Site::new("");
    let cache = |name: &str, content: &[u8]| site.write(&format!("run/var/cache/salt/master/{name}"), content);
    for id in ["old", "new", "web"] {
        site.write(&format!("run/etc/salt/pki/master/minions/{id}"), "key");
    }
    let guarded =
        |target: &[u8]| [b"\x81\xa1f\x83\xb0__saltmine_acl__\x01\xa8__data__\x02\xa9allow_tgt\xa3", target].concat();
    cache("minions/old/mine.p", b"\x81\xa1f\x01");
    cache("minions/old/data.p", b"\x81\xa6grains\x81\xa1g\x01");
    cache("mine/new.p", &guarded(b"we*"));
    cache("grains/new.p", b"\x81\xa1g\x01");
    cache("mine/web.p", &guarded(b"old"));
    cache("mine/unaccepted.p", b"\x81\xa1f\x03");
    let get = |target| {
        site.evaluate(&format!("salt.saltutil.runner('mine.get', tgt='{target}', fun='f', tgt_type='compound')"))
    };
    get("*").gives(r#"{"new":2,"old":1}"#);
    get("G@g:1").gives(r#"{"new":2,"old":1}"#);
    get("G@g:1 and").fails("malformed");
    cache("mine/new.p", b"\x81");
    get("*").fails("mine/new.p");
    site.evaluate("salt.saltutil.runner('manage.bootstrap')").fails("the runner 'manage.bootstrap' is not supported");
}

fn commit_all(repository: &Path) {
    let identity = ["-c", "user.name=test", "-c", "user.email=test@example.net", "-c", "commit.gpgsign=false"];
    for words in [&["init", "-q", "-b", "master"][..], &["add", "."], &["commit", "-qm", "test"]] {
        assert!(Command::new("git").current_dir(repository).args(identity).args(words).status().unwrap().success());
    }
}

#[test]
fn paths_below_a_git_root_are_read_from_the_commit() {
    let evaluate = |expression: &str| {
        let site = Site::new("ext_pillar: [git: ['master file://@ROOT@/repo': [root: sub]]]");
        site.write("pillar/main.sls", "");
        site.write("repo/sub/top.sls", "base: {'*': [main]}");
        site.write(
            "repo/sub/main.sls",
            format!("{{% set root = opts.pillar_roots.base[0] %}}v: {{{{ ({expression}) | tojson }}}}"),
        );
        site.write("repo/sub/keys/a.pub", "a: {{ 1 + 1 }}");
        site.write("repo/sub/keys/deep/b.pub", "b");
        commit_all(&site.path("repo"));
        site.render("web")
    };
    evaluate(
        "[salt.file.read(salt.file.dirname(tplpath) ~ '/keys/deep/b.pub'), salt.slsutil.renderer(root ~ '/keys/a.pub'), \
         salt.file.directory_exists(root ~ '/keys/'), salt.file.file_exists(root ~ '/keys'), salt.file.readdir(root ~ '/keys'), \
         salt.file.find(root ~ '/k*', name='*.pub', print='name'), salt.pillar.file_exists('keys/a.pub'), salt.pillar.file_exists('x')]",
    )
    .gives(r#"["b",{"a":2},true,false,[".","..","a.pub","deep"],["a.pub","b.pub"],true,false]"#);
    evaluate("salt.cmd.run('cat ' ~ tplpath)").fails("git remotes have no checkout");
    evaluate("salt.file.file_exists(root ~ '/../x')").fails("leads outside the git remote's root");
}

#[test]
fn look_ups_go_through_dig_where_it_is_installed() {
    let site = Site::new("");
    site.write(
        "bin/dig",
        "#!/bin/sh\ncase $3 in A) printf 'alias.\\n127.0.0.1\\n';; MX) echo 10 localhost.;; *) exit 9;; esac",
    );
    fs::set_permissions(site.path("bin/dig"), fs::Permissions::from_mode(0o755)).unwrap();
    site.evaluate("[salt.dnsutil.A('localhost'), salt.dnsutil.MX('localhost', true)]")
        .gives(r#"[["127.0.0.1"],[["10","127.0.0.1"]]]"#);
    site.evaluate("salt.dnsutil.AAAA('localhost')").fails("dig ended with exit status: 9");
    site.evaluate("salt.dnsutil.A('-localhost')").fails("is not a host name");
}

#[test]
fn what_a_template_logs_stays_one_line() {
    let logged = Site::new("").evaluate(r"salt.log.error('a\nb\x1b')").gives("true");
    assert!(logged.log.contains(r"main.sls for web: a\x0ab\x1b"), "{}", logged.log);
}
