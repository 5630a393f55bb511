app:
  greeting: Hello from git
  host: {{ grains['id'] }}.example.invalid
  workers: {{ grains.get('num_cpus', 1) * 2 }}
