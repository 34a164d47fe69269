extends: olmo2
