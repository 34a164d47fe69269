extends: norm
