"""A real `slapd` on loopback, with a few people and the three kinds of groups that Salt knows."""

import socket
import subprocess

from conftest import PATIENCE
from estate import free_port, wait_for, write_files

BASE = "dc=example,dc=test"
READER, READER_PASSWORD = f"cn=reader,{BASE}", "reader-Zk4"
# The last name must be escaped in a DN and in a filter alike.
PASSWORDS = {"lena": "lena-Qm7", "omar": "omar-Vb2", "o(x),*": "odd-Hh9"}


def person(name):
    escaped = name.replace(",", "\\,")
    return f"uid={escaped},ou=People,{BASE}"


def entries():
    yield BASE, {"objectClass": ["dcObject", "organization"], "dc": ["example"], "o": ["example"]}
    for unit in ("People", "Groups"):
        yield f"ou={unit},{BASE}", {"objectClass": ["organizationalUnit"], "ou": [unit]}
    yield READER, {"objectClass": ["person"], "cn": ["reader"], "sn": ["reader"], "userPassword": [READER_PASSWORD]}
    for name, password in PASSWORDS.items():
        names = {"uid": [name], "cn": [name], "sn": ["shared"]}
        yield person(name), {"objectClass": ["inetOrgPerson"], "userPassword": [password], **names}
    members = {"gidNumber": ["5000"], "memberUid": ["lena", "o(x),*"]}
    yield f"cn=ops,ou=Groups,{BASE}", {"objectClass": ["posixGroup"], "cn": ["ops"], **members}
    members = {"member": [person("lena")]}
    yield f"cn=admins,ou=Groups,{BASE}", {"objectClass": ["groupOfNames"], "cn": ["admins"], **members}


class Directory:
    """It takes an empty password for an anonymous bind, as Active Directory does."""

    def __init__(self, site):
        home, self.port, self.tls_port = site.root / "ldap", free_port(), free_port()
        self.certificate = home / "cert.pem"
        settings = [f"include /etc/ldap/schema/{name}.schema" for name in ("core", "cosine", "nis", "inetorgperson")]
        settings += ["modulepath /usr/lib/ldap", "moduleload back_mdb", "allow bind_anon_dn"]
        settings += [f"TLSCertificateFile {self.certificate}", f"TLSCertificateKeyFile {home}/key.pem"]
        settings += ["database mdb", "dbnosync", f'suffix "{BASE}"', f"directory {home}"]
        records = (
            f"dn: {dn}\n" + "".join(f"{name}: {value}\n" for name, values in fields.items() for value in values)
            for dn, fields in entries()
        )
        write_files(home, {"slapd.conf": "\n".join(settings) + "\n", "data.ldif": "\n".join(records)})
        certify = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -days 2 -subj /CN=directory"
        for command in (
            f"{certify} -addext subjectAltName=IP:127.0.0.1",
            "/usr/sbin/slapadd -f slapd.conf -l data.ldif",
        ):
            subprocess.run(command.split(), cwd=home, check=True, capture_output=True)
        addresses = f"ldap://127.0.0.1:{self.port} ldaps://127.0.0.1:{self.tls_port}"
        site.daemon(["/usr/sbin/slapd", "-d", "0", "-f", home / "slapd.conf", "-h", addresses], "slapd.out")
        wait_for(self._listens, "slapd", PATIENCE)

    def _listens(self):
        with socket.socket() as plain, socket.socket() as secure:
            return not (plain.connect_ex(("127.0.0.1", self.port)) or secure.connect_ex(("127.0.0.1", self.tls_port)))
