package colicuda

// IntView is a View whose values are int32, such as positions or row numbers.
type IntView struct{ words View }

// Ints returns the same memory as int32 values. Nothing is converted.
func (v View) Ints() IntView { return IntView{v} }

// Len returns the number of values in the view.
func (v IntView) Len() int { return v.words.length }

// Slice is as View.Slice.
func (v IntView) Slice(low, high int) (IntView, error) {
	part, err := v.words.Slice(low, high)
	return part.Ints(), err
}

// Upload is as View.Upload.
func (v IntView) Upload(src []int32) error { return upload(v.words, src) }

// Download is as View.Download.
func (v IntView) Download(dst []int32) error { return download(v.words, dst) }

// CopyFrom is as View.CopyFrom.
func (v IntView) CopyFrom(src IntView) error { return v.words.CopyFrom(src.words) }
