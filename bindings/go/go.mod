module colicuda

go 1.19
