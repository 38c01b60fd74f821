module cloche.invalid/examples

go 1.19

require cloche.invalid/cloche v0.0.0

replace cloche.invalid/cloche => ../../bindings/go
