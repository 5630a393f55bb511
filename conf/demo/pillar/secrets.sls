#!yaml|gpg
# `up` makes a key and a password, and puts the encrypted password in place of the last line.
app:
  password: |
    @ENCRYPTED_PASSWORD@
