app-config:
  file.managed:
    - name: {{ grains['demo_dir'] }}/app.conf
    - source: salt://app/app.conf.jinja
    - template: jinja
    - mode: '0600'
