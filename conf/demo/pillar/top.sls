base:
  '*':
    - app
  'role:web':
    - match: grain
    - secrets
