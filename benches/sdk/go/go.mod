module cloche.invalid/bench

go 1.19

require cloche.invalid/cloche v0.0.0

replace cloche.invalid/cloche => ../../../bindings/go
