module cloche.invalid/cloche

go 1.19
